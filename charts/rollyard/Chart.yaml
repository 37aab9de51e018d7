apiVersion: v2
name: rollyard
description: Collect reinforcement-learning rollouts on Kubernetes, recorded token for token.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [reinforcement-learning, rollouts, agents]
