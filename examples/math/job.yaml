apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: math
spec:
  image: rollyard/math:dev
  config:
    command: [python, qa_agent.py]
    env:
      MAX_TOKENS: "40" # short, so that a CPU keeps up; GSM8K needs about 512
  tasks:
    file: data/tasks.jsonl
    hiddenFields: [answer]
  samplesPerTask: 4
  parallelism: 16
  model:
    name: policy
    sampling: {temperature: 0.7}
  verifier:
    command: [python, grade.py]
