# For scripts/testcluster, after `scripts/build_images.sh --target testcluster`. Requests are small so that several
# releases fit on its one node.
image:
  pullPolicy: Never
archive:
  volume: {enabled: true}
server:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
gateway:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
upkeep:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
operator:
  resources:
    requests: {cpu: 10m, memory: 64Mi}
redis:
  image: {repository: rollyard/redis, tag: test, pullPolicy: Never}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
stubModel:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 64Mi}
