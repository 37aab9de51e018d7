{{/* The prefix of every name. It leaves room for a component and for the suffixes that controllers add. */}}
{{- define "rollyard.name" -}}
{{- $name := contains "rollyard" .Release.Name | ternary .Release.Name (printf "%s-rollyard" .Release.Name) -}}
{{- if or (gt (len $name) 40) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
rollyard-{{ sha256sum $name | trunc 10 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "rollyard.selector" -}}
app.kubernetes.io/name: rollyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "rollyard.labels" -}}
{{- $root := first . -}}
{{ include "rollyard.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "rollyard.metadata" -}}
name: {{ include "rollyard.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "rollyard.labels" . | nindent 2 }}
{{- end }}

{{/* A Service's address from any namespace, whatever the cluster's domain. Takes (list $ component). */}}
{{- define "rollyard.host" -}}
{{ include "rollyard.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "rollyard.image" -}}
{{ .repository }}:{{ .tag }}
{{- end }}

{{/* What scripts/build_images.sh puts on a node is never pulled: its name on Docker Hub is someone else's. The
operator's local_images.py has the same pattern. */}}
{{- define "rollyard.pullPolicy" -}}
{{ regexMatch `^(((index\.)?docker\.io/)?rollyard/.+|[-a-z0-9]+:dev)$` (include "rollyard.image" .) | ternary "Never" .pullPolicy }}
{{- end }}

{{- define "rollyard.secretName" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "rollyard.name" .)) }}
{{- end }}

{{/* A variable from a Secret. Takes (list variable secret key). */}}
{{- define "rollyard.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/* The variables of a client of the server. */}}
{{- define "rollyard.clientEnv" -}}
- name: ROLLYARD_URL
  value: http://{{ include "rollyard.host" (list . "server") }}:8000
{{ include "rollyard.secretEnv" (list "ROLLYARD_ADMIN_KEY" (include "rollyard.secretName" .) "admin-key") }}
{{- end }}

{{/* Text for a variable or a command, safe from the kubelet's expansion of $(NAME) and $$. */}}
{{- define "rollyard.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* What every container has. Takes (list image resources). */}}
{{- define "rollyard.container" -}}
image: {{ include "rollyard.image" (first .) | quote }}
imagePullPolicy: {{ include "rollyard.pullPolicy" (first .) }}
resources: {{ last . | default dict | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The server's registry: `models`, then the stub. A key stays in its Secret, and is named by a variable. */}}
{{- define "rollyard.models" -}}
{{- $models := list }}
{{- $names := list }}
{{- range $index, $model := .Values.models }}
  {{- if has $model.name $names }}
    {{- fail (printf "models: %q is listed twice. List it once, with one endpoint for each replica." $model.name) }}
  {{- end }}
  {{- if and $model.tokenizer (eq ($model.engine | default "") "openai") }}
    {{- fail (printf "models: %q has a tokenizer, but the engine openai takes no token ids. Remove one." $model.name) }}
  {{- end }}
  {{- $names = append $names $model.name }}
  {{- $entry := omit $model "apiKeySecret" }}
  {{- if $model.apiKeySecret }}
    {{- $entry = set $entry "apiKeyEnv" (printf "MODEL_KEY_%d" $index) }}
  {{- end }}
  {{- $models = append $models $entry }}
{{- end }}
{{- if and .Values.stubModel.enabled (not (has "policy" $names)) }}
  {{- $url := printf "http://%s:8000/v1" (include "rollyard.host" (list . "stub-model")) }}
  {{- $models = append $models (dict "name" "policy" "engine" "vllm" "endpoints" (list $url)) }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* The namespaces that the operator watches, as JSON. An empty list means all. */}}
{{- define "rollyard.namespaces" -}}
{{- $named := prepend .Values.operator.extraNamespaces .Release.Namespace | uniq -}}
{{ .Values.operator.clusterWide | ternary list $named | toJson }}
{{- end }}

{{/* The name of the operator's roles. Releases of one name in two namespaces must not share it. */}}
{{- define "rollyard.role" -}}
{{ .Release.Namespace }}:{{ include "rollyard.name" . }}-operator
{{- end }}

{{/* Redis's maxmemory in bytes. It follows the limit, so that lowering one cannot leave the other above it. */}}
{{- define "rollyard.redisMaxMemory" -}}
{{- $limit := dig "resources" "limits" "memory" "" .Values.redis | toString }}
{{- if not (regexMatch "^[0-9]+(\\.[0-9]+)?[MGT]i?$" $limit) }}
  {{- fail (printf "redis.resources.limits.memory is %q. Redis's maxmemory comes from it: give a size such as 512Mi or 4Gi." $limit) }}
{{- end }}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (regexFind "^[0-9.]+" $limit) (get $units (regexFind "[A-Za-z]+$" $limit)) .Values.redis.maxMemoryPercent 0.01 | int64 }}
{{- end }}

{{/* The name of the archive's claim, if it is on a volume. */}}
{{- define "rollyard.archiveClaim" -}}
{{- $volume := .Values.archive.volume -}}
{{ $volume.existingClaim | default (empty $volume.enabled | ternary "" (printf "%s-archive" (include "rollyard.name" .))) }}
{{- end }}

{{/* The affinity of pods that use the archive, as JSON. Takes (list $ values). A ReadWriteOnce volume attaches to one
node, so replicas, and the new pod of a rolling update, must join the pods that have it. The scheduler lets the first
pod of such a group go anywhere. */}}
{{- define "rollyard.archiveAffinity" -}}
{{- $root := first . }}
{{- $affinity := (last .).affinity | default dict | deepCopy }}
{{- if and (include "rollyard.archiveClaim" $root) (eq $root.Values.archive.volume.accessMode "ReadWriteOnce") }}
  {{- $labels := include "rollyard.selector" (list $root "server") | fromYaml }}
  {{- $selector := dict "matchLabels" $labels }}
  {{- if ($root.Values.upkeep).enabled }}
    {{- $either := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "server" "upkeep") }}
    {{- $selector = dict "matchLabels" (omit $labels $either.key) "matchExpressions" (list $either) }}
  {{- end }}
  {{- $together := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector }}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $toPods := $affinity.podAffinity | default dict }}
  {{- $toPods = set $toPods $required (append (get $toPods $required | default list) $together) }}
  {{- $affinity = set $affinity "podAffinity" $toPods }}
{{- end }}
{{- toJson $affinity }}
{{- end }}
