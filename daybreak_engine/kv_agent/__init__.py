"""Moves KV between one device's KV cache and the network, beside the steps. It imports no torch.

Every process that holds a KV cache has one agent: a worker with one rank, or each rank of a larger worker.
An agent knows places in its cache, and nothing of requests. The worker process decides what goes where (see
`worker.kv_transfer`), and is the only one that knows which block a place holds.

- `calls` defines what the worker asks of an agent, and `agent` implements that for one KV cache.
  `backoff` slows incoming KV down while the host is short of cores.
- `servicer` serves the cache's blocks to peers, and `direct` reads a like device's cache through Mooncake.
- `group` presents the agents of several ranks as one. It calls each over a `link`.
- `endpoint` runs the agent and the servicer in a rank's process, on a port of the rank's own.
"""
