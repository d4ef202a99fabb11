# One server with two NVIDIA GPUs: one for prefill and one for decode. It needs only the device plugin.

model:
  source: ibm-granite/granite-3.1-1b-a400m-instruct

options:
  device: cuda
  quantization: w8a8

pods:
  # Create this folder with `install -d -o 1000 -g 1000 /var/cache/daybreak`. Weights are then fetched and packed once.
  cache:
    hostPath: {path: /var/cache/daybreak, type: Directory}

# No GPU is spare, so an update stops each worker before it starts the new one.
devices:
  cuda:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
