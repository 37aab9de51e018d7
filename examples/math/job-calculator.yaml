apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: math-calculator
spec:
  image: rollyard/math:dev
  config:
    command: [python, calculator_agent.py]
    env:
      MAX_TOKENS: "128"
      MAX_TURNS: "3"
  tasks:
    file: data/tasks.jsonl
    hiddenFields: [answer]
  samplesPerTask: 2
  parallelism: 16
  model:
    name: policy
    sampling: {temperature: 0.7}
  verifier:
    command: [python, grade.py]
