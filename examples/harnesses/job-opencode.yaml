apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: opencode
spec:
  image: rollyard/harnesses:dev
  config:
    command: [sh, -c, 'exec python "$ROLLYARD_JOB_DIR/run.py" opencode']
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
    - {name: policy, answersTo: [title]} # the policy writes the title of the session, and is not trained on it
  tasks:
    file: tasks.jsonl
    idField: id
    hiddenFields: [tests]
