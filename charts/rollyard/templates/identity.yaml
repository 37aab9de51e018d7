{{- /* A role and its binding. Takes (list $ purpose namespace rules subjects). With no namespace they are cluster-wide. */}}
{{- define "rollyard.grant" -}}
{{- $root := first . }}
{{- $name := printf "%s:%s-%s" $root.Release.Namespace (include "rollyard.name" $root) (index . 1) }}
{{- $namespace := index . 2 }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "rollyard.labels" (list $root "identity") | fromYaml) }}
{{- if $namespace }}
  {{- $metadata = set $metadata "namespace" $namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{ index . 3 | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects: {{ index . 4 | toJson }}
{{- end }}

{{- if (.Values.kubernetesIdentity).enabled }}
{{- $service := printf "%s-server" (include "rollyard.name" .) }}
{{- /* An upgrade with --reuse-values has no default for this. */}}
{{- $callers := dig "subjects" (list (dict "kind" "Group" "name" "system:authenticated")) .Values.kubernetesIdentity }}

{{- /* The server asks whose a token is, and what they may do. */}}
{{- $account := include "rollyard.serviceAccountName" (list . "server" .Values.server) }}
{{- if eq $account "default" }}
  {{- fail "server.serviceAccount.name is default, which would let jobs' pods review tokens. Use another." }}
{{- end }}
{{- $tokens := dict "apiGroups" (list "authentication.k8s.io") "resources" (list "tokenreviews") "verbs" (list "create") }}
{{- $access := dict "apiGroups" (list "authorization.k8s.io") "resources" (list "subjectaccessreviews") "verbs" (list "create") }}
{{- $server := dict "kind" "ServiceAccount" "name" $account "namespace" .Release.Namespace }}
{{- include "rollyard.grant" (list . "reviews" "" (list $tokens $access) (list $server)) }}

{{- /* Callers reach this one Service through the API server's proxy, whose verb follows the request's method. */}}
{{- $proxy := dict "apiGroups" (list "") "resources" (list "services/proxy") "resourceNames" (list (printf "%s:http" $service)) }}
{{- $proxy = set $proxy "verbs" (list "get" "create" "update" "patch" "delete") }}
{{- include "rollyard.grant" (list . "callers" .Release.Namespace (list $proxy) $callers) }}

{{- /* Callers look up a namespace's server in kube-public, where no team can write. */}}
{{- $entries := list }}
{{- range $namespace := include "rollyard.namespaces" . | fromJsonArray }}
  {{- $entries = append $entries (printf "rollyard.%s" $namespace) }}
{{- end }}
{{- $entries = $entries | default (list "rollyard") }}
{{- $read := dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" $entries "verbs" (list "get") }}
{{- include "rollyard.grant" (list . "directory" "kube-public" (list $read) $callers) }}
{{- range $entry := $entries }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote $entry }}
  namespace: kube-public
  labels:
    {{- include "rollyard.labels" (list $ "identity") | nindent 4 }}
data:
  namespace: {{ quote $.Release.Namespace }}
  service: {{ quote $service }}
{{- end }}
{{- end }}
