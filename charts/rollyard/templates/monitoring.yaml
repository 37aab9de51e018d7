{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "operator") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "rollyard.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: metrics, port: 8081, targetPort: metrics}
{{- if (.Values.upkeep).enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "upkeep") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "rollyard.selector" (list . "upkeep") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: 8000}
{{- end }}
{{- range $component := prepend (include "rollyard.serverComponents" . | fromJsonArray) "operator" }}
{{- $port := eq $component "operator" | ternary "metrics" "http" }}
{{- $metadata := include "rollyard.metadata" (list $ $component) | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ merge $metadata (dict "labels" ($.Values.serviceMonitor.labels | default dict)) | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: {{ $port }}
      path: /metrics
      {{- with $.Values.serviceMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
