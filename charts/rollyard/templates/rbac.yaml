{{- define "rollyard.operatorRules" -}}
- apiGroups: [rollyard.dev]
  resources: [rolloutjobs]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [rollyard.dev]
  resources: [rolloutjobs/status]
  verbs: [patch]
- apiGroups: [rollyard.dev]
  resources: [rolloutjobs/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create]
- apiGroups: [""]
  resources: [limitranges]
  verbs: [list]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
# This role owns the sandboxes that no job does, so that Kubernetes removes them with the release.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [{{ .Values.operator.clusterWide | ternary "clusterroles" "roles" }}]
  resourceNames: [{{ include "rollyard.role" . | quote }}]
  verbs: [get]
{{- end -}}

{{- $account := include "rollyard.serviceAccountName" (list . "operator" .Values.operator) }}
{{- if eq $account "default" }}
  {{- fail "operator.serviceAccount.name is default, which would give the operator's rights to jobs' pods. Use another." }}
{{- end }}
{{- $role := include "rollyard.role" . | quote }}
{{- $kind := .Values.operator.clusterWide | ternary "ClusterRole" "Role" }}
{{- range $namespace := include "rollyard.namespaces" . | fromJsonArray | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "rollyard.labels" (list $ "operator") | nindent 4 }}
rules:
  {{- include "rollyard.operatorRules" $ | nindent 2 }}
  {{- if eq $namespace $.Release.Namespace }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "rollyard.name" $ }}-ledger]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "rollyard.labels" (list $ "operator") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
