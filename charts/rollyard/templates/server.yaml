{{- /* The CLI finds this Service by its labels, and the admin key by the Secret's name. Among several servers, it takes
the one that has its namespace's jobs. */}}
{{- $annotations := dict "rollyard.dev/key-secret" (include "rollyard.secretName" .) "rollyard.dev/namespaces" (include "rollyard.namespaces" .) }}
{{ include "rollyard.serviceAndIngress" (list . "server" $annotations) }}
---
{{- /* It keeps a gateway of its own, for runners outside the cluster and for those built with an older Rollyard. */}}
{{ include "rollyard.serverDeployment" (list . "server" (empty (.Values.upkeep).enabled | ternary "api,gateway,upkeep" "api,gateway")) }}
