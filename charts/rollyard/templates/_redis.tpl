{{/* The hosts of the replicated Redis's nodes, as JSON. */}}
{{- define "rollyard.redisHosts" -}}
{{- $hosts := list }}
{{- range $index := until 3 }}
  {{- $hosts = append $hosts (include "rollyard.host" (list $ (printf "redis-%d" $index))) }}
{{- end }}
{{- toJson $hosts }}
{{- end }}

{{/* What the scripts of a node of the replicated Redis need to know. */}}
{{- define "rollyard.redisNodeEnv" -}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- {name: OWN_HOST, value: "$(POD_NAME).{{ .Release.Namespace }}.svc"}
- {name: HOSTS, value: {{ include "rollyard.redisHosts" . | fromJsonArray | join " " | quote }}}
- {name: REDIS_PORT, value: "6379"}
- {name: SENTINEL_PORT, value: "26379"}
{{- end }}

{{/* The variables by which a server finds Redis. */}}
{{- define "rollyard.redisClientEnv" -}}
{{- $external := .Values.redis.external }}
{{- $password := dict "name" (include "rollyard.secretName" .) "key" "redis-password" }}
{{- $sentinelPassword := dict }}
{{- $sentinels := list }}
{{- $url := printf "redis://%s:6379" (include "rollyard.host" (list . "redis")) }}
{{- if $external.url }}
  {{- $url = $external.url }}
  {{- $password = $external.passwordSecret }}
  {{- $sentinels = $external.sentinels }}
  {{- $sentinelPassword = $external.sentinelPasswordSecret }}
{{- else if .Values.redis.replicated }}
  {{- $url = "redis://rollyard" }}
  {{- $sentinelPassword = $password }}
  {{- range include "rollyard.redisHosts" . | fromJsonArray }}
    {{- $sentinels = append $sentinels (printf "%s:26379" .) }}
  {{- end }}
{{- end -}}
- name: ROLLYARD_REDIS_URL
  value: {{ include "rollyard.literal" $url }}
{{- with $password }}
{{ include "rollyard.secretEnv" (list "ROLLYARD_REDIS_PASSWORD" .name .key) }}
{{- end }}
{{- with $sentinels }}
- {name: ROLLYARD_REDIS_SENTINELS, value: {{ include "rollyard.literal" (join "," .) }}}
{{- end }}
{{- with $sentinelPassword }}
{{ include "rollyard.secretEnv" (list "ROLLYARD_REDIS_SENTINEL_PASSWORD" .name .key) }}
{{- end }}
{{- if and $external.url (not (kindIs "invalid" $external.minReplicas)) }}
- {name: ROLLYARD_REDIS_MIN_REPLICAS, value: {{ quote $external.minReplicas }}}
{{- end }}
{{- end }}

{{/* The affinity of the replicated Redis's pods, as JSON: apart if they can be, unless the values have their own rule. */}}
{{- define "rollyard.redisAffinity" -}}
{{- $affinity := .Values.redis.affinity | default dict | deepCopy }}
{{- if not $affinity.podAntiAffinity }}
  {{- $selector := dict "matchLabels" (include "rollyard.selector" (list . "redis") | fromYaml) }}
  {{- $terms := list }}
  {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    {{- $terms = append $terms (dict "weight" 100 "podAffinityTerm" (dict "topologyKey" $key "labelSelector" $selector)) }}
  {{- end }}
  {{- $affinity = set $affinity "podAntiAffinity" (dict "preferredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

{{/* A volume from an earlier time with replicas may name itself the primary, and its old data would replace today's. */}}
{{- define "rollyard.refuseOldReplicas" -}}
{{- $name := printf "%s-redis" (include "rollyard.name" .) }}
{{- if and (lookup "apps/v1" "StatefulSet" .Release.Namespace $name) (not (lookup "v1" "Service" .Release.Namespace (printf "%s-1" $name))) }}
  {{- range $index := list 1 2 }}
    {{- $claim := printf "data-%s-%d" $name $index }}
    {{- if lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claim }}
      {{- fail (printf "redis.replicated: the claim %s is left from an earlier time with replicas. Delete it first." $claim) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
