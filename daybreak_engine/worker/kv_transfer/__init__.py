"""Moves KV cache between workers, for disaggregated prefill and decode and for cross-worker prefix caching.

This package decides what moves, on the worker's event loop. The bytes are moved by the agents in
`daybreak_engine.kv_agent`, straight between the processes that hold them, and never through the gateway,
Redis or the engine's thread. Each KV block or recurrent state travels as one frame: a header and a payload.

- `connector` puts the parts together for a worker. `peers` holds what two workers must agree on.
- Out: `directory` says where a frame is in the KV cache, and `sender` serves frames and reports on transfers.
  `offload` saves blocks to the worker's offload tiers (host memory and disk) and to the store nodes.
- In: `receiver` chooses a request's sources, `watcher` follows the sender's reports, `prefix_lookup` finds a
  cached prefix, and `page_loader` has the frames written to the request's pages, as many at a time as
  `call_sizes` says.

A KV transfer from prefill to decode goes like this:

1. The gateway starts the sequence on both workers at the same time, with one id.
2. Decode names that id on its `Watch` stream to prefill. It reserves pages only when prefill reports that it
   has scheduled the request. So queued prompts take no decode memory, and two full workers cannot wait for
   each other. If prefill preempts the request, decode frees the pages and waits again.
3. Prefill reports how many blocks it has finished, and decode fetches those that it lacks, as it would fetch
   a cached prefix. The last report has the first token. The tail, which is the partial block and the
   recurrent state, is then fetched too. If it is small it comes with the report instead, and so do the
   blocks that the report is the first to announce.
4. Decode releases the transfer, reports that token to the gateway too, and continues without computing any
   prompt position.

A draining decode worker migrates its requests in the same way (see `worker.drain`).

Cached state is never the only copy of anything. A failed transfer or fetch does not fail the request: the
receiver recomputes what is missing.
"""
