# docs/kubernetes.md explains these values, and examples/ has complete installations.

model:
  # A Hugging Face name, an object store's URL, or a folder under /models.
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  # A hub model's branch, tag or commit. Give a commit, so that every new pod gets the same weights.
  revision: ""
  # The model's name in the API. Default: the source.
  name: ""
  # Any volume source, mounted read-only at /models. For example: {persistentVolumeClaim: {claimName: models}}
  volume: {}

# Options of `daybreak serve` for every role, without their dashes. For example: {quantization: w8a8}
options:
  drain-timeout: 120

# A role may override `options` and any key of `pods`. A role with 0 replicas is not deployed.
#
# A worker's options also shape its pods. `device` picks an entry of `devices`, the parallel sizes give the
# number of devices, and `nnodes` above 1 makes each replica a group of that many pods, in a LeaderWorkerSet.
#
# `autoscaling` needs KEDA and `monitoring.prometheusUrl`. `replicas` is then the minimum.
#   autoscaling:
#     maxReplicas: 8
#     queue: 48       # Requests for each replica, running or waiting.
#     latency: 0.05   # Seconds, at the 90th percentile: between tokens for decode, in the queue for the others.
#     behavior: {}    # As in a HorizontalPodAutoscaler.
gateway:
  replicas: 1
  options:
    host: 0.0.0.0
    # api-server-count: 4   # Processes in each pod. Request a CPU for each.
# A model that takes images needs at least one vision replica.
vision:
  replicas: 0
prefill:
  replicas: 1
decode:
  replicas: 1
kvstore:
  replicas: 0
  # The spec of each node's PersistentVolumeClaim. Without one, blocks are kept only in memory.
  claim: {}

# Each revision has its own vision, prefill and decode workers, and may override `model.source`, `model.revision`,
# `model.name`, `options` and those roles. The first revision gets the traffic at installation, and keeps it until
# `daybreak rollout` promotes another or its entry is removed.
revisions:
  - name: default

# Gateways save the promoted revision in a ConfigMap, so that it outlasts every pod. The chart makes a Role that
# may read and patch only that ConfigMap, and a ServiceAccount for gateways unless `serviceAccountName` gives one.
promotions:
  # If false, give gateways a persistent `cache`, or use a Redis with persistence.
  enabled: true

# Settings for the pods of every role. Other keys: nodeSelector, tolerations, affinity, topologySpreadConstraints,
# priorityClassName, runtimeClassName, schedulerName, hostNetwork, labels, annotations, envFrom, volumes and
# volumeMounts, each with its Kubernetes meaning.
pods:
  resources: {}
  # For example: {HF_ENDPOINT: https://mirror.example.com}
  env: {}
  # The volume source for downloads and packed weights. Default: an emptyDir, which each new pod fills again.
  cache: {}
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
  disruptionBudget:
    maxUnavailable: 1
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

# Settings for each value of a worker's `device` option: the image's suffix, the device plugin's resource, and any
# key of `pods`. Gateways and store nodes count as `cpu`.
devices:
  cpu:
    imageSuffix: -cpu
  cuda:
    imageSuffix: -cuda
    resource: nvidia.com/gpu
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  npu:
    imageSuffix: -ascend
    resource: huawei.com/Ascend910
    securityContext:
      # The Ascend runtime mounts the driver into the root file system.
      readOnlyRootFilesystem: false

# A pod runs REPOSITORY:TAG with its device's suffix. No image is published: build and push them.
image:
  repository: daybreak
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets for a private registry.
  pullSecrets: []

# Names of Secrets that you make. No secret is ever a value of this chart.
secrets:
  # Holds mesh-token, api-key, and redis-password or redis-url. Default: a generated Secret, kept on upgrades.
  existing: ""
  # Holds variables for the pods that read the model: HF_TOKEN, AWS_ACCESS_KEY_ID and so on.
  model: ""
  # Holds keys.toml, from `daybreak key`.
  apiKeys: ""
  # Holds tls.crt and tls.key, for both APIs.
  apiTls: ""
  # Holds ca.crt, tls.crt and tls.key, for mutual TLS between services.
  meshTls: ""

# An existing ServiceAccount, such as one that may read the model's bucket.
serviceAccountName: ""

# The gateways' Service, with REST on port 8000, and gRPC on 50051.
service:
  type: ClusterIP
  annotations: {}

# One Redis without persistence, from the CPU image. Other keys: nodeSelector, tolerations, affinity, priorityClassName.
redis:
  # If false, `secrets.existing` must have redis-url.
  enabled: true
  resources: {}

# Each list holds a NetworkPolicy's peers.
networkPolicy:
  enabled: true
  # Who may call the APIs. Empty: anyone.
  clients: []
  # Who may read metrics. Empty: anyone.
  scrapers:
    - namespaceSelector: {}
  # Services of this mesh that are outside this release, or on the host's network.
  peers: []

monitoring:
  # The Prometheus server that KEDA queries for autoscaling.
  prometheusUrl: ""
  # These two need the Prometheus Operator. Without a PodMonitor, pods have prometheus.io/ annotations.
  podMonitor: false
  alerts: false
  # Installs the dashboard as a ConfigMap, labelled for Grafana's sidecar.
  dashboard: false
  # Labels for those three objects, such as the one by which your Prometheus selects them.
  labels: {}
