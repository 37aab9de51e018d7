# The platform image, which scripts/build_images.sh builds. It is not published: use your own registry's name.
image:
  repository: rollyard/platform
  tag: dev
  pullPolicy: IfNotPresent
# Names of Secrets for pulling images.
imagePullSecrets: []

# A Secret with the entries `admin-key` and, for the chart's own Redis, `redis-password`. Without one, the chart
# generates both and keeps them across upgrades. Argo CD and `helm template` cannot keep them, and need this.
existingSecret: ""

# The models that jobs can name.
models: []
#  - name: policy
#    endpoints: [http://vllm.inference.svc:8000/v1]
#    engine: vllm
#    servedName: Qwen/Qwen3-8B
#    apiKeySecret: {name: vllm, key: api-key}

server:
  replicas: 1
  # How long a silent worker keeps its attempt.
  leaseSeconds: 30
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

operator:
  # Where RolloutJobs may be, besides the release's namespace. Each of these must exist.
  extraNamespaces: []
  # Watch every namespace, with a ClusterRole.
  clusterWide: false
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

redis:
  # With a URL, the chart runs no Redis and ignores the rest of this section.
  external:
    url: ""
    # The Secret entry that holds its password: {name: my-redis, key: password}
    passwordSecret: null
  # Redis 7.0 or later, with `sh`, `redis-server` and `redis-cli`.
  image:
    repository: docker.io/library/redis
    tag: "8.2"
    pullPolicy: IfNotPresent
  # Redis's maxmemory, as a share of its memory limit. Rewriting the append-only file needs the rest.
  maxMemoryPercent: 50
  # Kubernetes does not let these change after the first install.
  storage:
    size: 8Gi
    className: ""
  resources:
    requests: {cpu: 100m, memory: 2Gi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A deterministic stand-in for a model, for a first run. It is registered as `policy`, unless `models` has that name.
stubModel:
  enabled: false
  resources:
    requests: {cpu: 25m, memory: 96Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
