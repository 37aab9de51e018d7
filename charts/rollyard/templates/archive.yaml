{{- $archive := .Values.archive }}
{{- $claim := include "rollyard.archiveClaim" . }}
{{- if and $archive.url $claim }}
  {{- fail "archive.url and archive.volume are both set, and there is one archive. Unset archive.url, or archive.volume.enabled and .existingClaim." }}
{{- end }}
{{- if and $archive.credentialsSecret (not $archive.url) }}
  {{- fail "archive.credentialsSecret is set without archive.url. Set both, or neither." }}
{{- end }}
{{- if and $claim (not $archive.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rollyard.metadata" (list . "archive") | nindent 2 }}
  annotations:
    # It holds the only copy of archived rollouts, and Redis's claim outlives the release too.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $archive.volume.accessMode }}]
  {{- with $archive.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $archive.volume.size }}}
{{- end }}
