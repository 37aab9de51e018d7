apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: gemini-cli
spec:
  image: rollyard/harnesses:dev
  config:
    command: [sh, -c, 'exec python "$ROLLYARD_JOB_DIR/run.py" gemini-cli']
    env:
      CONTEXT_TOKENS: "131072" # the length of your model's context
    workspace: ../coding/repos
    artifacts: [patch.diff]
    onFailure: Verify
  verifier:
    command: [sh, -c, 'exec python "$ROLLYARD_JOB_DIR/verify.py"']
  model:
    name: policy
  auxiliaryModels:
    - {name: policy, answersTo: ["gemini-*"]} # side calls, such as for a summary, reach the policy and are not trained on
  tasks:
    file: tasks.jsonl
    idField: id
    hiddenFields: [tests]
