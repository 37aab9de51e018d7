{{- if and .Values.redis.replicated (not .Values.redis.external.url) }}
{{- range $index := until 3 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rollyard.name" $ }}-redis-{{ $index }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "rollyard.labels" (list $ "redis") | nindent 4 }}
spec:
  # A node's address outlives its pod, so what the Sentinels remember stays true, and its name always resolves.
  publishNotReadyAddresses: true
  selector:
    {{- include "rollyard.selector" (list $ "redis") | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ include "rollyard.name" $ }}-redis-{{ $index }}
  ports:
    - {name: redis, port: 6379, targetPort: 6379}
    - {name: sentinel, port: 26379, targetPort: 26379}
{{- end }}
{{- end }}
