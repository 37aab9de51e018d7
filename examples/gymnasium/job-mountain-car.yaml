apiVersion: rollyard.dev/v1alpha1
kind: RolloutJob
metadata:
  name: mountain-car
spec:
  image: rollyard/gymnasium:dev
  isolation: Session
  config:
    command: [python, mountain_car.py]
  tasks:
    inline:
      - {seed: 1, epsilon: 0.1} # reaches the flag
      - {seed: 2, epsilon: 1} # acts at random, and is truncated after 200 steps
  samplesPerTask: 2
  parallelism: 4
