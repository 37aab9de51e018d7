apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rollyard.metadata" (list . "operator") | nindent 2 }}
spec:
  # Two operators at once would both start pods.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      {{- include "rollyard.podMetadata" (list . "operator" .Values.operator) | nindent 6 }}
    spec:
      {{- include "rollyard.pod" (list . "operator" .Values.operator) | nindent 6 }}
      automountServiceAccountToken: true
      containers:
        - name: operator
          {{- include "rollyard.container" (list .Values.image .Values.operator.resources) | nindent 10 }}
          command: [python, -m, rollyard_operator]
          env:
            {{- include "rollyard.clientEnv" . | nindent 12 }}
            {{- if (.Values.gateway).enabled }}
            - name: ROLLYARD_GATEWAY_URL
              value: http://{{ include "rollyard.host" (list . "gateway") }}:8000
            {{- end }}
            - {name: ROLLYARD_LOG_LEVEL, value: {{ .Values.logLevel }}}
            - name: ROLLYARD_PLATFORM_IMAGE
              value: {{ include "rollyard.image" .Values.image | quote }}
            - name: ROLLYARD_PLATFORM_PULL_POLICY
              value: {{ .Values.image.pullPolicy }}
            - name: ROLLYARD_IMAGE_PULL_SECRETS
              value: {{ toJson .Values.imagePullSecrets | quote }}
            - name: ROLLYARD_NAMESPACES
              value: {{ include "rollyard.namespaces" . | quote }}
            - {name: ROLLYARD_RELEASE_NAMESPACE, value: {{ quote .Release.Namespace }}}
            {{- if not .Values.operator.clusterWide }}
            - {name: ROLLYARD_LEDGER, value: {{ include "rollyard.name" . }}-ledger}
            {{- end }}
            - {name: ROLLYARD_ROLE, value: {{ include "rollyard.role" . | quote }}}
            {{- include "rollyard.extra" .Values.operator.extraEnv | nindent 12 }}
          {{- include "rollyard.envFrom" .Values.operator.extraEnvFrom | nindent 10 }}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "rollyard.extra" .Values.operator.extraVolumeMounts | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "rollyard.extra" .Values.operator.extraVolumes | nindent 8 }}
{{- include "rollyard.accountAndBudget" (list . "operator" .Values.operator) }}
