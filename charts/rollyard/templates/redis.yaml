{{- if not .Values.redis.external.url }}
{{- if .Values.redis.external.passwordSecret }}
  {{- fail "redis.external.passwordSecret is set without redis.external.url. Set both, or neither." }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "redis") | nindent 2 }}
spec:
  # Not headless: the address outlives the pod, so no cached DNS answer prolongs a restart.
  selector:
    {{- include "rollyard.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: 6379}
{{- if .Values.redis.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rollyard.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rollyard.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        # The operator sets the component of every job's pod, so no podTemplate can match this.
        {{- range $component := include "rollyard.serverComponents" . | fromJsonArray }}
        - podSelector:
            matchLabels:
              {{- include "rollyard.selector" (list $ $component) | nindent 14 }}
        {{- end }}
      ports:
        - {protocol: TCP, port: 6379}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rollyard.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "rollyard.name" . }}-redis
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      {{- include "rollyard.podMetadata" (list . "redis" .Values.redis) | nindent 6 }}
    spec:
      {{- include "rollyard.pod" (list . "redis" .Values.redis) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          {{- include "rollyard.container" (list .Values.redis.image .Values.redis.resources) | nindent 10 }}
          command: [sh, -c, {{ include "rollyard.literal" (.Files.Get "files/start-redis.sh") }}]
          env:
            {{- include "rollyard.secretEnv" (list "REDISCLI_AUTH" (include "rollyard.secretName" .) "redis-password") | nindent 12 }}
            - {name: MAX_MEMORY_BYTES, value: {{ include "rollyard.redisMaxMemory" . | quote }}}
            {{- include "rollyard.extra" .Values.redis.extraEnv | nindent 12 }}
          {{- include "rollyard.envFrom" .Values.redis.extraEnvFrom | nindent 10 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -x PONG"]}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 10
          # Only the port: Redis refuses commands while it loads its file, and a restart would begin that again.
          livenessProbe:
            tcpSocket: {port: redis}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- include "rollyard.extra" .Values.redis.extraVolumeMounts | nindent 12 }}
      volumes:
        {{- include "rollyard.extra" .Values.redis.extraVolumes | nindent 8 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storage.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.redis.storage.size }}}
{{- include "rollyard.accountAndBudget" (list . "redis" .Values.redis) }}
{{- end }}
