{{- if (.Values.gateway).enabled }}
{{ include "rollyard.serviceAndIngress" (list . "gateway" dict) }}
---
{{ include "rollyard.serverDeployment" (list . "gateway" "gateway") }}
{{- if (.Values.gateway.autoscaling).enabled }}
{{- $scaling := merge (deepCopy .Values.gateway.autoscaling) (dict "minReplicas" 2 "maxReplicas" 10 "cpuPercent" 60) }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
  {{- fail "gateway.autoscaling.minReplicas is above maxReplicas. Lower the one, or raise the other." }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "rollyard.metadata" (list . "gateway") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "rollyard.name" . }}-gateway}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.cpuPercent }}}
{{- end }}
{{- else if ((.Values.gateway).autoscaling).enabled }}
  {{- fail "gateway.autoscaling.enabled is set without gateway.enabled. Set both, or neither." }}
{{- end }}
