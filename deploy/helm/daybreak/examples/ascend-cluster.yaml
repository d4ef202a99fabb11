# A large MoE that takes images, on an air-gapped cluster of Atlas A2 nodes with eight NPUs each. The parallel
# sizes are an example: `daybreak plan` works them out for your model.
# It needs the Ascend device plugin and runtime, LeaderWorkerSet, KEDA and the Prometheus Operator.

model:
  source: /models/kimi-k3.1-w4a8
  name: kimi-k3.1
  volume:
    persistentVolumeClaim: {claimName: models}

image:
  repository: registry.example.com/ai/daybreak
  pullSecrets: [registry]

secrets:
  existing: daybreak-mesh
  apiKeys: daybreak-keys
  meshTls: daybreak-mesh-tls

redis:
  enabled: false

options:
  device: npu
  max-model-len: 131072

pods:
  env:
    HF_HUB_OFFLINE: "1"

devices:
  cpu:
    nodeSelector: {example.com/pool: general}
  npu:
    nodeSelector: {workerselector: dls-worker-node}
    # A whole group of spare nodes is rare, so an update stops a replica before it starts the new one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    # Create this folder on each node with `install -d -o 1000 -g 1000 /var/cache/daybreak`.
    cache:
      hostPath: {path: /var/cache/daybreak, type: Directory}
    # The addresses of the NPUs' own network ports.
    volumes:
      - name: hccn
        hostPath: {path: /etc/hccn.conf, type: File}
    volumeMounts:
      - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}

gateway:
  replicas: 3
  resources:
    requests: {cpu: 2, memory: 4Gi}
  autoscaling: {maxReplicas: 12, queue: 400}

vision:
  replicas: 2
  autoscaling: {maxReplicas: 8, queue: 8}

prefill:
  replicas: 2
  options:
    nnodes: 8
    tensor-parallel-size: 8
    pipeline-parallel-size: 8
    enable-expert-parallel: true
    max-num-batched-tokens: 8192
    max-num-seqs: 64
  autoscaling: {maxReplicas: 4, latency: 2}

decode:
  replicas: 2
  options:
    nnodes: 8
    tensor-parallel-size: 8
    data-parallel-size: 8
    enable-expert-parallel: true
    # The weights leave too little memory for the default batch.
    max-num-seqs: 64
    max-num-batched-tokens: 512
  autoscaling:
    maxReplicas: 6
    # Three quarters of what a group can run: 8 data-parallel replicas with 64 sequences each.
    queue: 384
    behavior:
      # A group takes long to load, so it is kept through a lull.
      scaleDown: {stabilizationWindowSeconds: 1800}

kvstore:
  replicas: 4
  options:
    kv-store-memory-bytes: 96G
    kv-disk-bytes: 1800G
  resources:
    requests: {memory: 104Gi}
  claim:
    resources:
      requests: {storage: 2Ti}

networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  podMonitor: true
  alerts: true
  dashboard: true
