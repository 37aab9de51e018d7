{{- if not .Values.redis.external.url }}
{{- if .Values.redis.external.passwordSecret }}
  {{- fail "redis.external.passwordSecret is set without redis.external.url. Set both, or neither." }}
{{- end }}
{{- if .Values.redis.external.sentinels }}
  {{- fail "redis.external.sentinels is set without redis.external.url. Give the primary's name there, as in redis://mymaster." }}
{{- end }}
{{- $name := printf "%s-redis" (include "rollyard.name" .) }}
{{- $replicated := .Values.redis.replicated }}
{{- $placed := deepCopy .Values.redis }}
{{- if $replicated }}
  {{- include "rollyard.refuseOldReplicas" . }}
  {{- $placed = set $placed "affinity" (include "rollyard.redisAffinity" . | fromJson) }}
  {{- /* Two of the three must run, whatever the values say. */}}
  {{- $placed = set $placed "podDisruptionBudget" (dict "enabled" true) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "redis") | nindent 2 }}
spec:
  # Not headless: the address outlives the pod, so no cached DNS answer prolongs a restart.
  selector:
    {{- include "rollyard.selector" (list . "redis") | nindent 4 }}
    {{- if $replicated }}
    # Only for the servers that are still running when replicas are turned on.
    statefulset.kubernetes.io/pod-name: {{ $name }}-0
    {{- end }}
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
        {{- if $replicated }}
        - podSelector:
            matchLabels:
              {{- include "rollyard.selector" (list . "redis") | nindent 14 }}
        {{- end }}
      ports:
        - {protocol: TCP, port: 6379}
        {{- if $replicated }}
        - {protocol: TCP, port: 26379}
        {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rollyard.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: {{ $replicated | default false | ternary 3 1 }}
  serviceName: {{ include "rollyard.name" . }}-redis
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      {{- include "rollyard.podMetadata" (list . "redis" .Values.redis) | nindent 6 }}
    spec:
      {{- include "rollyard.pod" (list . "redis" $placed) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          {{- include "rollyard.container" (list .Values.redis.image .Values.redis.resources) | nindent 10 }}
          {{- $script := .Files.Get "files/start-redis.sh" }}
          {{- if $replicated }}
            {{- $script = print (.Files.Get "files/find-primary.sh") $script }}
          {{- end }}
          command: [sh, -c, {{ include "rollyard.literal" $script }}]
          workingDir: /data
          env:
            {{- include "rollyard.secretEnv" (list "REDISCLI_AUTH" (include "rollyard.secretName" .) "redis-password") | nindent 12 }}
            - {name: MAX_MEMORY_BYTES, value: {{ include "rollyard.redisMaxMemory" . | quote }}}
            {{- if $replicated }}
            {{- include "rollyard.redisNodeEnv" . | nindent 12 }}
            {{- end }}
            {{- include "rollyard.extra" .Values.redis.extraEnv | nindent 12 }}
          {{- include "rollyard.envFrom" .Values.redis.extraEnvFrom | nindent 10 }}
          ports:
            - {name: redis, containerPort: 6379}
          {{- if $replicated }}
          # No liveness probe: the port stays closed for as long as the node waits for the Sentinels.
          readinessProbe:
            exec: {command: [sh, -c, {{ include "rollyard.literal" (.Files.Get "files/redis-ready.sh") }}]}
            periodSeconds: 3
            timeoutSeconds: 8
            failureThreshold: 2
          {{- else }}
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
          {{- end }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- include "rollyard.extra" .Values.redis.extraVolumeMounts | nindent 12 }}
        {{- if $replicated }}
        - name: sentinel
          {{- $resources := dict "requests" (dict "cpu" "10m" "memory" "32Mi") "limits" (dict "memory" "128Mi") }}
          {{- include "rollyard.container" (list .Values.redis.image $resources) | nindent 10 }}
          command: [sh, -c, {{ include "rollyard.literal" (.Files.Get "files/start-sentinel.sh") }}]
          workingDir: /data
          env:
            {{- include "rollyard.secretEnv" (list "REDISCLI_AUTH" (include "rollyard.secretName" .) "redis-password") | nindent 12 }}
            {{- include "rollyard.redisNodeEnv" . | nindent 12 }}
            # With less, a Sentinel could choose among the replicas by what they had before the primary was lost.
            - {name: DOWN_AFTER_MS, value: "5000"}
          ports:
            - {name: sentinel, containerPort: 26379}
          livenessProbe:
            tcpSocket: {port: sentinel}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /data}
        {{- end }}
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
{{- include "rollyard.accountAndBudget" (list . "redis" $placed) }}
{{- end }}
