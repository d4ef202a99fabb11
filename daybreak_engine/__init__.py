"""The inference engine, which runs a model for the prefill, decode and vision services.

A request passes down through these parts:

- `worker/` serves an engine over gRPC, runs it on its own thread, and transfers KV between workers.
- `engine.py` is the step loop: schedule, run the model, update the requests.
- `scheduler/` decides which requests run and which KV cache pages they use. It imports no torch.
- `runner/` turns a scheduled batch into tensors, runs the forward pass and samples.
- `models/` and `layers/` define forward passes, in terms of operators that `backends/` implements.

Beside them, `kv_cache/` allocates the KV cache's memory and `weights/` loads checkpoints. `distributed/`
shards a model among ranks, and `executor/` runs their processes. `calibration/` and `shape_trace/` serve
`daybreak quantize` and `daybreak plan`, and `probe/` checks a backend's operators against the reference.
`staging.py` and `accelerator.py` move data to and from a device without making the host wait.
"""

import os

from daybreak_core.host.resources import configure_thread_pools

configure_thread_pools()  # This must precede the import of torch, in rank processes too.
# Torch would import an installed torch_npu by itself. Without CANN, that ends the process before Daybreak can
# report the cause.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
