{{- if (.Values.aggregatedRoles).enabled }}
{{- /* Each is whole, so that it can also be bound alone. `administer` is a verb that only Rollyard asks about. */}}
{{- $verbs := dict "view" (list "get" "list" "watch") }}
{{- $verbs = set $verbs "edit" (concat $verbs.view (list "create" "update" "patch" "delete" "deletecollection")) }}
{{- $verbs = set $verbs "admin" (append $verbs.edit "administer") }}
{{- range $role, $allowed := $verbs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s:%s-%s" $.Release.Namespace (include "rollyard.name" $) $role | quote }}
  labels:
    {{- include "rollyard.labels" (list $ "roles") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [rollyard.dev]
    resources: [rolloutjobs]
    verbs: {{ toJson $allowed }}
{{- end }}
{{- end }}
