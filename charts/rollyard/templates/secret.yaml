{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "rollyard.secretName" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rollyard.metadata" (list . "keys") | nindent 2 }}
data:
  {{- range list "admin-key" "read-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
