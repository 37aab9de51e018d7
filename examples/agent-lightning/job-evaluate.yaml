apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: sums-evaluation
spec:
  image: agent-lightning:dev
  config:
    command: [python, agent.py]
  agentLightning:
    envMap:
      QUESTION: input.question
      ANSWER: input.answer
  model:
    name: policy
  tasks:
    inline:
      - {question: "What is 3 + 4?", answer: 7}
      - {question: "What is 12 + 30?", answer: 42}
