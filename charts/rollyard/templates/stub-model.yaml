{{- if .Values.stubModel.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rollyard.metadata" (list . "stub-model") | nindent 2 }}
spec:
  selector:
    {{- include "rollyard.selector" (list . "stub-model") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rollyard.metadata" (list . "stub-model") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "rollyard.selector" (list . "stub-model") | nindent 6 }}
  template:
    metadata:
      {{- include "rollyard.podMetadata" (list . "stub-model" .Values.stubModel) | nindent 6 }}
    spec:
      {{- include "rollyard.pod" (list . "stub-model" .Values.stubModel) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: stub-model
          {{- include "rollyard.container" (list .Values.image .Values.stubModel.resources) | nindent 10 }}
          command: [python, -m, rollyard.devmodel, stub, --host, 0.0.0.0, --port, "8000"]
          env:
            {{- include "rollyard.extra" .Values.stubModel.extraEnv | nindent 12 }}
          {{- include "rollyard.envFrom" .Values.stubModel.extraEnvFrom | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            {{- include "rollyard.extra" .Values.stubModel.extraVolumeMounts | nindent 12 }}
      volumes:
        {{- include "rollyard.extra" .Values.stubModel.extraVolumes | nindent 8 }}
{{- include "rollyard.accountAndBudget" (list . "stub-model" .Values.stubModel) }}
{{- end }}
