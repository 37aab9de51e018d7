{{/* The Service of the server or the gateway, and its Ingress. Takes (list $ component annotations). */}}
{{- define "rollyard.serviceAndIngress" -}}
{{- $root := first . }}
{{- $component := index . 1 }}
{{- $own := get $root.Values $component }}
{{- $service := $own.service | default dict }}
{{- $type := $service.type | default "ClusterIP" }}
{{- $balancer := pick $service "loadBalancerClass" "loadBalancerSourceRanges" }}
{{- if or (and $service.nodePort (eq $type "ClusterIP")) (and $balancer (ne $type "LoadBalancer")) }}
  {{- fail (printf "%s.service has settings that the type %s does not take. Set %s.service.type." $component $type $component) }}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (initial .) | nindent 2 }}
  {{- with merge (last .) ($service.annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $type }}
  {{- with $balancer }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    {{- include "rollyard.selector" (initial .) | nindent 4 }}
  ports:
    - name: http
      port: 8000
      targetPort: 8000
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- $ingress := $own.ingress | default dict }}
{{- if $ingress.enabled }}
{{- if not $ingress.hosts }}
  {{- fail (printf "%s.ingress has no hosts. Give one, as in hosts: [{host: rollyard.example.com}]." $component) }}
{{- end }}
{{- /* The API, Gemini's and the dashboard, and not /metrics, which needs no key. */}}
{{- $usual := list (dict "path" "/v1") (dict "path" "/v1beta") }}
{{- if eq $component "server" }}
  {{- $usual = concat $usual (list (dict "path" "/ui") (dict "path" "/" "pathType" "Exact")) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "rollyard.metadata" (initial .) | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths | default $usual }}
          {{- $pathType := .pathType | default "Prefix" }}
          {{- /* Any other path may be a pattern, or be rewritten. */}}
          {{- $safe := or (regexMatch "^/(v1|v1beta|ui|healthz|readyz|openapi\\.json)(/[-\\w/]*)?$" .path) (and (eq .path "/") (eq $pathType "Exact")) }}
          {{- if not (or $safe $ingress.publishMetrics) }}
            {{- fail (printf "%s.ingress: the path %s may publish /metrics, which needs no key. Leave out `paths`, or set %s.ingress.publishMetrics." $component .path $component) }}
          {{- end }}
          - path: {{ quote .path }}
            pathType: {{ $pathType }}
            backend:
              service:
                name: {{ include "rollyard.name" $root }}-{{ $component }}
                port: {name: http}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
