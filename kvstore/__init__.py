"""Hashes, transfers and stores KV cache blocks for all services. It handles only bytes, without torch.

A store node is a service that runs no model and only caches KV blocks for the workers. A frame is one cached
item (a KV block, a recurrent state checkpoint or an image's embeddings) with a checksummed header.

A prefix that a worker or store node holds can be a cache hit for any worker that may call it and has the same
weights and numerics. Blocks move peer to peer, and Redis only says where they are. Cached state is never the
only copy of anything, so every failure costs only a recompute. All formats here are internal, and change
under a new version number.

- Formats: `keys` hashes blocks, `frame` wraps them with a checksum, and `wire` cuts frames into messages.
  `shards` describes the parts of a block that a worker's ranks hold.
- Finding blocks: each service publishes what it has through `index`, and `lookup` queries that.
- Moving blocks: `client` reads from one peer's `servicer`, over a `transport` such as `mooncake`, and `fetch`
  divides a prefix among several sources.
- Keeping blocks: `tiers` holds them in memory and on `disk`, under the policy in `eviction`.
- Store nodes: `service` runs one, `placement` chooses a block's nodes, and `rebalance` moves blocks when
  nodes come or go.

The KV transfer from prefill to decode is in `daybreak_engine.worker.kv_transfer`.
"""
