apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: openenv
spec:
  image: rollyard/openenv:dev
  isolation: Session
  config:
    command: [python, agent.py]
    env:
      MAX_TOKENS: "64"
  tasks:
    inline: # each row is the arguments of the server's reset
      - {dataset: chain_sum, seed: 100, questions: 3, options: {max_terms: 2, max_digits: 2}}
      - {dataset: chain_sum, seed: 200, questions: 3, options: {max_terms: 2, max_digits: 3}}
      - {dataset: products, seed: 300, questions: 3, options: {max_terms: 2, max_digits: 1}}
      - {dataset: products, seed: 400, questions: 3, options: {max_terms: 2, max_digits: 2}}
  samplesPerTask: 2
  parallelism: 8
  model:
    name: policy
    sampling: {temperature: 0.7}
  podTemplate:
    spec:
      initContainers:
        - name: environment
          image: rollyard/openenv:dev
          command: [python, server.py]
          restartPolicy: Always # a sidecar: the agent starts once its probe passes, and it stops after the agent
          startupProbe:
            # The kubelet's own probes cannot reach 127.0.0.1 in the pod.
            exec: {command: [bash, -c, ": </dev/tcp/127.0.0.1/8000"]}
            periodSeconds: 1
            failureThreshold: 180
