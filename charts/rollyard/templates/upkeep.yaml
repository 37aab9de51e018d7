{{- if (.Values.upkeep).enabled }}
{{ include "rollyard.serverDeployment" (list . "upkeep" "upkeep") }}
{{- end }}
