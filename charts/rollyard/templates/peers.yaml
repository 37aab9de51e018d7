{{- range $component := without (include "rollyard.serverComponents" . | fromJsonArray) "upkeep" }}
---
# By this name, a server that cannot write to Redis finds the others, to ask whether they can.
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list $ (printf "%s-peers" $component)) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "rollyard.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: 8000}
{{- end }}
