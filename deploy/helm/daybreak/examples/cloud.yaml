# The cloud half of an edge-and-cloud mesh: vision and prefill on GPUs, for every site that installs edge.yaml.
# The sites must reach these nodes' addresses, and the Redis, whose redis-url must be rediss://.

model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct

# An edge decodes on other devices, so the numerics are set here and not left to each device's default.
options:
  zone: cloud
  device: cuda
  quantization: w8a8
  dtype: float16

secrets:
  existing: daybreak-mesh
  meshTls: daybreak-mesh-tls

redis:
  enabled: false

# With hostNetwork, a worker advertises its node's address. A node holds at most one pod of each role.
pods:
  hostNetwork: true
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

gateway:
  replicas: 0
decode:
  replicas: 0
vision:
  replicas: 1
prefill:
  replicas: 2
  autoscaling: {maxReplicas: 8, latency: 0.5}

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  podMonitor: true
