apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "server") | nindent 2 }}
  annotations:
    # The CLI finds this Service by its labels, and the admin key by this name.
    rollyard.dev/key-secret: {{ include "rollyard.secretName" . | quote }}
    # Among several servers, it takes the one that has its namespace's jobs.
    rollyard.dev/namespaces: {{ include "rollyard.namespaces" . | quote }}
spec:
  selector:
    {{- include "rollyard.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: 8000}
---
{{- /* It keeps a gateway of its own, for runners outside the cluster and for those built with an older Rollyard. */}}
{{ include "rollyard.serverDeployment" (list . "server" (empty (.Values.upkeep).enabled | ternary "api,gateway,upkeep" "api,gateway")) }}
