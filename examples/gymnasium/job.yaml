apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: cartpole
spec:
  image: rollyard/gymnasium:dev
  isolation: Session
  config:
    command: [python, cartpole.py]
  tasks:
    inline:
      - {seed: 1} # no weights: acts at random, and the pole soon falls
      - {seed: 2}
      - {seed: 3, weights: [0, 0, 10, 1]}
      - {seed: 4, weights: [1, 5, 100, 20], max_steps: 100} # still upright when the episode is truncated
  samplesPerTask: 4
  parallelism: 16
