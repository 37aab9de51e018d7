{{/* A Deployment of the server's program. Takes (list $ component roles); the component's values have its name. */}}
{{- define "rollyard.serverDeployment" -}}
{{- $component := index . 1 }}
{{- $roles := index . 2 }}
{{- with first . }}
{{- $own := get .Values $component }}
{{- $drain := dig "drainSeconds" (eq $component "gateway" | ternary 900 20) $own | int }}
{{- /* Longer than the SDKs keep an idle connection, so that none is closed under a request. */}}
{{- $lameDuck := eq $component "gateway" | ternary 20 0 }}
{{- /* The gateway never reads the archive, so no volume ties its pods to a node. */}}
{{- $archives := ne $component "gateway" }}
{{- $claim := and $archives (include "rollyard.archiveClaim" .) }}
{{- $onOneNode := and $claim (eq .Values.archive.volume.accessMode "ReadWriteOnce") }}
{{- $budget := $own.podDisruptionBudget | default dict }}
{{- if and $onOneNode (gt (int $own.replicas) 1) $budget.enabled (not (pick $budget "minAvailable" "maxUnavailable")) }}
  {{- fail (printf "%s.podDisruptionBudget would block a drain for ever, since a ReadWriteOnce archive keeps all replicas on one node. Use a bucket or a ReadWriteMany volume, or no budget." $component) }}
{{- end }}
{{- $reviews := and (eq $component "server") (not (empty (.Values.kubernetesIdentity).enabled)) }}
{{- $placed := deepCopy $own }}
{{- if $archives }}
  {{- $placed = set $placed "affinity" (include "rollyard.archiveAffinity" (list . $own) | fromJson) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rollyard.metadata" (list . $component) | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $own) }}
  replicas: {{ dig "replicas" (eq $component "gateway" | ternary 2 1) $own }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list . $component) | nindent 6 }}
  template:
    metadata:
      {{- include "rollyard.podMetadata" (list . $component $own) | nindent 6 }}
    spec:
      {{- include "rollyard.pod" (list . $component $placed) | nindent 6 }}
      automountServiceAccountToken: {{ $reviews }}
      terminationGracePeriodSeconds: {{ add $lameDuck $drain 10 }}
      containers:
        - name: server
          {{- include "rollyard.container" (list .Values.image ($own.resources | default .Values.server.resources)) | nindent 10 }}
          command: [python, -m, rollyard.server]
          env:
            - {name: ROLLYARD_HOST, value: 0.0.0.0}
            - {name: ROLLYARD_PORT, value: "8000"}
            - {name: ROLLYARD_ROLES, value: {{ quote $roles }}}
            - {name: ROLLYARD_WORKERS, value: {{ $own.workers | default 1 | quote }}}
            - {name: ROLLYARD_DRAIN_SECONDS, value: {{ quote $drain }}}
            - {name: ROLLYARD_LAME_DUCK_SECONDS, value: {{ quote $lameDuck }}}
            {{- if (.Values.gateway).enabled }}
            - {name: ROLLYARD_SEPARATE_GATEWAY, value: "true"}
            {{- end }}
            - {name: ROLLYARD_LOG_LEVEL, value: {{ .Values.logLevel }}}
            {{- include "rollyard.secretEnv" (list "ROLLYARD_ADMIN_KEY" (include "rollyard.secretName" .) "admin-key") | nindent 12 }}
            - name: ROLLYARD_READ_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "rollyard.secretName" . | quote }}, key: read-key, optional: true}
            {{- include "rollyard.redisClientEnv" . | nindent 12 }}
            {{- if ne $component "upkeep" }}
            - {name: ROLLYARD_PEERS_HOST, value: {{ include "rollyard.host" (list . (printf "%s-peers" $component)) }}}
            {{- end }}
            {{- if eq 1 (include "rollyard.namespaces" . | fromJsonArray | len) }}
            - {name: ROLLYARD_DEFAULT_NAMESPACE, value: {{ quote .Release.Namespace }}}
            {{- end }}
            - {name: ROLLYARD_RELEASE_NAMESPACE, value: {{ quote .Release.Namespace }}}
            {{- if $reviews }}
            - {name: ROLLYARD_IDENTITY_NAMESPACES, value: {{ include "rollyard.namespaces" . | quote }}}
            {{- end }}
            - name: ROLLYARD_MODELS
              value: {{ include "rollyard.literal" (include "rollyard.models" .) }}
            {{- range $index, $model := .Values.models }}
            {{- with $model.apiKeySecret }}
            {{- include "rollyard.secretEnv" (list (printf "MODEL_KEY_%d" $index) .name .key) | nindent 12 }}
            {{- end }}
            {{- end }}
            - name: ROLLYARD_SANDBOXES
              value: {{ include "rollyard.literal" (omit (.Values.sandboxes | default dict) "networkPolicy" | toJson) }}
            - {name: ROLLYARD_SANDBOX_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: HF_HOME, value: /tmp/huggingface}
            {{- with .Values.server.hfTokenSecret }}
            {{- include "rollyard.secretEnv" (list "HF_TOKEN" .name .key) | nindent 12 }}
            {{- end }}
            {{- with .Values.server.leaseSeconds }}
            - {name: ROLLYARD_LEASE_SECONDS, value: {{ quote . }}}
            {{- end }}
            {{- if and $archives (or $claim .Values.archive.url) }}
            - name: ROLLYARD_ARCHIVE_URL
              value: {{ include "rollyard.literal" (.Values.archive.url | default "/archive") }}
            - {name: ROLLYARD_ARCHIVE_AFTER_SECONDS, value: {{ toJson .Values.archive.afterSeconds | quote }}}
            {{- end }}
            {{- $quotas := include "rollyard.quotas" . | fromJson }}
            {{- if or $quotas.default $quotas.namespaces }}
            - name: ROLLYARD_QUOTAS
              value: {{ include "rollyard.literal" (toJson $quotas) }}
            {{- end }}
            {{- if not (kindIs "invalid" .Values.retentionSeconds) }}
            - {name: ROLLYARD_RETENTION_SECONDS, value: {{ toJson .Values.retentionSeconds | quote }}}
            {{- end }}
            {{- include "rollyard.extra" $own.extraEnv | nindent 12 }}
          {{- $sources := $own.extraEnvFrom | default list }}
          {{- with and $archives .Values.archive.credentialsSecret }}
            {{- $sources = prepend $sources (dict "secretRef" (dict "name" .)) }}
          {{- end }}
          {{- include "rollyard.envFrom" $sources | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            # A server that cannot write leaves its Service, unless none can: then it stays, to make callers wait.
            httpGet: {path: "/readyz{{ if ne $component "upkeep" }}?last_resort=true{{ end }}", port: http}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Keep serving until every node has stopped sending here.
            preStop:
              exec: {command: [sleep, "3"]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.server.tokenizerVolume }}
            - {name: tokenizers, mountPath: /tokenizers, readOnly: true}
            {{- end }}
            {{- if $claim }}
            - {name: archive, mountPath: /archive}
            {{- end }}
            {{- include "rollyard.extra" $own.extraVolumeMounts | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.server.tokenizerVolume }}
        - {{ merge (dict "name" "tokenizers") . | toJson }}
        {{- end }}
        {{- with $claim }}
        - {name: archive, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- include "rollyard.extra" $own.extraVolumes | nindent 8 }}
{{- include "rollyard.accountAndBudget" (list . $component $own) }}
{{- end }}
{{- end }}

{{/* The quotas, as JSON. Where namespaces share the chart's Redis, each by default gets a share of its maxmemory. */}}
{{- define "rollyard.quotas" -}}
{{- $given := .Values.quotas | default dict }}
{{- $default := $given.default | default dict | deepCopy }}
{{- $percent := dig "sharedMemoryPercent" 33 $given }}
{{- $shared := ne 1 (include "rollyard.namespaces" . | fromJsonArray | len) }}
{{- if and $percent $shared (not .Values.redis.external.url) (not $default.memory) }}
  {{- $_ := set $default "memory" (mulf (include "rollyard.redisMaxMemory" .) $percent 0.01 | int64 | toString) }}
{{- end }}
{{- dict "default" $default "namespaces" ($given.namespaces | default dict) | toJson }}
{{- end }}

{{/* The components that run the server's program, as JSON. An upgrade with --reuse-values may lack the others' values. */}}
{{- define "rollyard.serverComponents" -}}
{{- $components := list "server" }}
{{- range $component := list "gateway" "upkeep" }}
  {{- if (get $.Values $component | default dict).enabled }}
    {{- $components = append $components $component }}
  {{- end }}
{{- end }}
{{- toJson $components }}
{{- end }}
