# A first run on minikube or kind, with the images that scripts/build_images.sh put on the node.
image:
  pullPolicy: Never
stubModel:
  enabled: true
archive:
  volume: {enabled: true, size: 5Gi}
redis:
  storage:
    size: 2Gi
  resources:
    requests: {memory: 128Mi}
    limits: {memory: 1Gi}
