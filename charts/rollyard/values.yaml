# The platform image, which scripts/build_images.sh builds. It is not published, and is never pulled under this name:
# build it on the nodes, or use your own registry's name.
image:
  repository: rollyard/platform
  tag: dev
  pullPolicy: IfNotPresent
# Names of Secrets for pulling images.
imagePullSecrets: []

# A Secret with the entries `admin-key`, `redis-password` for the chart's own Redis, and optionally `read-key`. Without
# one, the chart generates them and keeps them across upgrades. Argo CD and `helm template` cannot, and need this.
existingSecret: ""

# Let people and pods show their Kubernetes token in place of a key. Their rights in a namespace are then those that
# RBAC gives them on its RolloutJobs. It makes cluster-wide objects, and some in kube-public.
kubernetesIdentity:
  enabled: false
  # Who may find the server, and reach it through the API server. The server still checks each request.
  subjects:
    - {kind: Group, name: "system:authenticated"}
# ClusterRoles that add RolloutJobs to Kubernetes' own view, edit and admin roles.
aggregatedRoles:
  enabled: false

# The models that jobs can name.
models: []
#  - name: policy
#    endpoints: [http://vllm.inference.svc:8000/v1]
#    engine: vllm
#    servedName: Qwen/Qwen3-8B
#    tokenizer: Qwen/Qwen3-8B
#    adapter: my-lora
#    routedExperts: false
#    logprobsKind: raw
#    apiKeySecret: {name: vllm, key: api-key}

# The sandboxes that the admin key and teams' keys may start. A job's own are in its spec.sandboxes.
sandboxes:
  # The images that are allowed, beside those in `warm`. `*` stands for any text.
  images: []
  # How many may be in use at once, by the admin key and by each team. A further one waits for a place.
  limit: 1024
  # Unused sandboxes to keep running: [{image: python:3.12-slim, count: 8}]
  warm: []
  # A pod template for them. Their container is named `agent`.
  podTemplate: {}
  # Let only the server and the operator connect to any sandbox, a job's too. It needs a network plugin that enforces
  # NetworkPolicies.
  networkPolicy: true

# Where finished rollouts move, out of Redis's memory: a bucket or a volume. With neither, they stay in Redis.
archive:
  # s3://bucket/prefix
  url: ""
  # The name of a Secret of AWS_* variables, for the server.
  credentialsSecret: ""
  volume:
    # Make a claim, which is kept on uninstall.
    enabled: false
    size: 20Gi
    storageClassName: ""
    # Use this claim, and make none.
    existingClaim: ""
    # Of either claim. ReadWriteOnce keeps the server's pods on one node; ReadWriteMany lets them spread.
    accessMode: ReadWriteOnce
  # How long a complete group stays in Redis.
  afterSeconds: 600
# Delete a job and its rollouts, archived ones too, this long after it ends. By default they are kept.
retentionSeconds: null
# What the jobs of each namespace may hold in Redis, such as {memory: 1Gi, jobs: 200}.
quotas:
  # Where the operator watches several namespaces, this share of the chart's Redis stands in for `default.memory`.
  # Running attempts can take a namespace to twice its quota. 0 sets no quota.
  sharedMemoryPercent: 33
  default: {}
  # By namespace. Each overrides the fields of `default` that it has.
  namespaces: {}

# Of the server and the operator: debug, info, warning or error.
logLevel: info
# Have the Prometheus Operator scrape the server and the operator. Its CRDs must be installed.
serviceMonitor:
  enabled: false
  # Those that your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  # By default, Prometheus's own.
  interval: ""

server:
  replicas: 1
  # Processes in each pod. Each can use one core, and needs memory of its own.
  workers: 1
  # How long the calls in flight get to end when a pod is stopped.
  drainSeconds: 20
  # How long a silent worker keeps its attempt.
  leaseSeconds: 30
  # The Secret entry that holds a Hugging Face token, for a gated tokenizer: {name: huggingface, key: token}
  hfTokenSecret: null
  # A volume of tokenizer folders, mounted read-only at /tokenizers: {persistentVolumeClaim: {claimName: models}}
  tokenizerVolume: null
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  # `gateway` takes `service` and `ingress` too.
  service:
    # Or NodePort, which takes `nodePort`; or LoadBalancer, which takes `loadBalancerClass` and `loadBalancerSourceRanges`.
    type: ClusterIP
    annotations: {}
  ingress:
    enabled: false
    className: ""
    annotations: {}
    # [{host: rollyard.example.com}]. A host with no `paths` gets the API and the dashboard.
    hosts: []
    # [{hosts: [rollyard.example.com], secretName: rollyard-tls}]
    tls: []
    # Allow `paths` that may reach /metrics, which needs no key.
    publishMetrics: false
  # `gateway`, `upkeep`, `operator`, `redis` and `stubModel` take all of the rest too.
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  # One with no labelSelector counts the component's own pods.
  topologySpreadConstraints: []
  extraEnv: []
  extraEnvFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  # With a name, annotations or `create: true`, the chart makes an account. With `create: false`, `name` is one that
  # exists. Otherwise the pods use the namespace's default account, unless they need rights of their own.
  serviceAccount:
    name: ""
    annotations: {}
  # It takes `minAvailable` or `maxUnavailable`. With neither, one pod at a time may be evicted.
  podDisruptionBudget:
    enabled: false

# Pods of their own for the model calls of jobs' pods. They share `server`'s lease, token and tokenizers.
gateway:
  enabled: false
  # Ignored with autoscaling.
  replicas: 2
  workers: 1
  # A pod that is stopped stays until its calls have ended, for this long at most. Set it above your longest call.
  drainSeconds: 900
  # A HorizontalPodAutoscaler, which needs the cluster's metrics server.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    # Of the CPU request, which should be one core for each worker.
    cpuPercent: 60
  resources:
    requests: {cpu: 1, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Pods of their own for the archiver, the reaper and the rest of the background work, which the server's then leave alone.
upkeep:
  enabled: false
  replicas: 1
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
    # Its Sentinels, as host:port. The URL then has the primary's name in place of a host: redis://mymaster
    sentinels: []
    sentinelPasswordSecret: null
    # How many replicas must have a write before it is acknowledged. By default 1 with Sentinels, and otherwise 0.
    minReplicas: null
  # Run three pods, each with a Redis, a Sentinel and a volume, so that the loss of any one loses nothing.
  replicated: false
  # Redis 7.0 or later, with `sh`, `redis-server`, `redis-cli` and `redis-check-rdb`.
  image:
    repository: docker.io/library/redis
    tag: "8.2"
    pullPolicy: IfNotPresent
  # Let only the server's pods connect. It needs a network plugin that enforces NetworkPolicies.
  networkPolicy: true
  # Redis's maxmemory, as a share of its memory limit. Rewriting the append-only file needs the rest.
  maxMemoryPercent: 50
  # Kubernetes does not let these change after the first install.
  storage:
    size: 8Gi
    storageClassName: ""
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
