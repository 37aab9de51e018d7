apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: sums
spec:
  image: agent-lightning:dev
  isolation: Process
  config:
    command: [python]
  agentLightning:
    agentClass: agent:SumAgent
    envMap:
      QUESTION: input.question
      ANSWER: input.answer
  model:
    name: policy
  tasks:
    keepOpen: true
  parallelism: 8
