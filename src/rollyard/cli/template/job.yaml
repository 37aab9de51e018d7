# Here:          rollyard run job.yaml --local-model stub --out rollouts.jsonl
# On a cluster:  build the image, then kubectl apply -f job.yaml
apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: "my-env"
spec:
  image: "my-env:dev"  # built from the Dockerfile; `rollyard run` ignores it
  isolation: Process  # a new process for each attempt, in a warm pod; for a pod each, remove this and both preloads
  config:
    command: [python, agent.py]
    preload: [openai]  # imported once, and each attempt is forked from that interpreter
    timeoutSeconds: 120
  verifier:
    command: [python, verifier.py]
    preload: [json, pathlib, re]
  tasks:
    file: tasks.jsonl
    idField: id
    # This agent shows the model only the question. If yours lets it read files or run code, uncomment the
    # next line, add tasks.jsonl to .dockerignore, and send the tasks with `rollyard submit job.yaml`.
    # hiddenFields: [answer]
  samplesPerTask: 2
  parallelism: 4
  model:
    name: policy
    sampling: {temperature: 1.0}
