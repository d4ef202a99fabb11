# One site of an edge-and-cloud mesh: a gateway and a CPU decode worker, which only call outwards.
# The model, the numerics and both Secrets are those of cloud.yaml.

model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct

options:
  # Give each site its own zone.
  zone: edge-shop
  quantization: w8a8
  dtype: float16

secrets:
  existing: daybreak-mesh
  meshTls: daybreak-mesh-tls

redis:
  enabled: false

pods:
  # Create this folder with `install -d -o 1000 -g 1000 /var/cache/daybreak`.
  cache:
    hostPath: {path: /var/cache/daybreak, type: Directory}

prefill:
  replicas: 0
decode:
  resources:
    limits: {cpu: 4, memory: 4Gi}

service:
  type: LoadBalancer
