{{- if not .Values.operator.clusterWide }}
{{- /* The operator lists the extra namespaces' unfinished jobs here. It has no `data`, so that an upgrade keeps them. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rollyard.metadata" (list . "ledger") | nindent 2 }}
{{- end }}
