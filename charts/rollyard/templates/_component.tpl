{{/* The settings that every component takes, such as the server or Redis. Each may be missing from its values, as after
an upgrade with --reuse-values, so the defaults are here. */}}

{{/* A pod template's metadata. Takes (list $ component values). */}}
{{- define "rollyard.podMetadata" -}}
{{- $selector := include "rollyard.selector" (initial .) | fromYaml }}
{{- $labels := (last .).podLabels | default dict }}
{{- range $label, $_ := $labels }}
  {{- if or (hasKey $selector $label) (hasPrefix "rollyard.dev/" $label) }}
    {{- fail (printf "podLabels of %s: Rollyard selects pods by %s. Use another label." (index $ 1) $label) }}
  {{- end }}
{{- end -}}
labels:
  {{- merge $selector $labels | toYaml | nindent 2 }}
{{- with (last .).podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What every pod has. Takes (list $ component values). */}}
{{- define "rollyard.pod" -}}
{{- $own := last . -}}
# Service links would add variables such as ROLLYARD_PORT, which are settings.
enableServiceLinks: false
serviceAccountName: {{ include "rollyard.serviceAccountName" . | quote }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Or every start would walk all of a volume's files.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- $ownPods := dict "matchLabels" (include "rollyard.selector" (initial .) | fromYaml) }}
{{- with $own.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  {{- /* With no selector, Kubernetes would count no pod and spread nothing. */}}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $ownPods) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The items of extraEnv, extraEnvFrom, extraVolumes or extraVolumeMounts, to follow the chart's own. */}}
{{- define "rollyard.extra" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* A container's `envFrom`, if it has any. Takes a list of sources. */}}
{{- define "rollyard.envFrom" -}}
{{- with . -}}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}

{{/* "true" if the chart makes the component's account. Takes (list $ component values). Unless it is asked to, it makes
only those that it gives rights, since the namespace's default account may hold pull secrets or a cloud identity. */}}
{{- define "rollyard.createsAccount" -}}
{{- $account := (last .).serviceAccount | default dict }}
{{- $reviews := and (eq (index . 1) "server") ((first .).Values.kubernetesIdentity).enabled }}
{{- if dig "create" (or (eq (index . 1) "operator") $reviews $account.name $account.annotations) $account }}true{{ end }}
{{- end }}

{{/* Takes (list $ component values). */}}
{{- define "rollyard.serviceAccountName" -}}
{{- $account := (last .).serviceAccount | default dict }}
{{- if not (or $account.name (dig "create" true $account)) }}
  {{- fail (printf "serviceAccount.create of %s is false. Give an existing account as serviceAccount.name." (index . 1)) }}
{{- end }}
{{- $own := printf "%s-%s" (include "rollyard.name" (first .)) (index . 1) }}
{{- $account.name | default (empty (include "rollyard.createsAccount" .) | ternary "default" $own) }}
{{- end }}

{{/* The objects that go with a component's pods, each after a `---`. Takes (list $ component values). */}}
{{- define "rollyard.accountAndBudget" -}}
{{- $account := (last .).serviceAccount | default dict }}
{{- if include "rollyard.createsAccount" . }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rollyard.serviceAccountName" . | quote }}
  namespace: {{ quote (first .).Release.Namespace }}
  labels:
    {{- include "rollyard.labels" (initial .) | nindent 4 }}
  {{- with $account.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- $budget := (last .).podDisruptionBudget | default dict }}
{{- if $budget.enabled }}
{{- $bound := pick $budget "minAvailable" "maxUnavailable" }}
{{- if gt (len $bound) 1 }}
  {{- fail (printf "podDisruptionBudget of %s has both minAvailable and maxUnavailable. Remove one." (index . 1)) }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rollyard.metadata" (initial .) | nindent 2 }}
spec:
  # By default neither a single replica nor a pod that never gets ready holds up a node's drain.
  {{- $bound | default (dict "maxUnavailable" 1) | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "rollyard.selector" (initial .) | nindent 6 }}
{{- end }}
{{- end }}
