apiVersion: v1
kind: Pod
metadata:
  {{- include "rollyard.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # The pod stays until the next test, for `helm test --logs`.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "rollyard.pod" (list . "server" (omit .Values.server "affinity" "topologySpreadConstraints")) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "rollyard.container" (list .Values.image .Values.server.resources) | nindent 6 }}
      command: [python, -c, {{ include "rollyard.literal" (.Files.Get "files/check.py") }}]
      env:
        {{- include "rollyard.clientEnv" . | nindent 8 }}
