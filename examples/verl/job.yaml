apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: verl-products
spec:
  config:
    command: [python, agent.py]
  tasks:
    keepOpen: true
    idField: extra_info.index
    hiddenFields: [reward_model]
  parallelism: 64
  model:
    name: verl-products
  verifier:
    command: [python, grade.py]
