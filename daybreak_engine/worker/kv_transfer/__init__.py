"""Moves KV cache between workers, for disaggregated prefill and decode and for cross-worker prefix caching.

`sender` and `receiver` are the two ends of a KV transfer, and `peers` holds what they agree on. `offload`
saves blocks to the worker's offload tiers (host memory and disk) and to the KV store services.
`prefix_lookup` fetches a cached prefix from those places or from other workers. The bytes travel directly
between services, never through the gateway or Redis. Each KV block or recurrent state is sent as one frame: a
header and a payload.

A KV transfer from prefill to decode goes like this:

1. The gateway calls `Prefill` and `Decode` at the same time, with one id.
2. Decode calls `AwaitTransfer`, which answers when prefill has admitted the request. Only then does decode
   reserve pages. So queued prompts take no decode memory, and two full workers cannot wait for each other. If
   prefill preempts the request, decode frees the pages and waits again.
3. Decode calls `Pull` with the number of blocks that it already has. The other blocks stream as prefill
   finishes them. The tail (the partial block and the recurrent state) and the first token follow.
4. Decode reports that token to the gateway too, and continues without computing any prompt position.

A draining decode worker migrates its requests in the same way (see `worker.drain`).

The sender copies blocks outside the engine thread, so a transfer never waits for a step. It does not pin the
page or slot, and checks afterwards that it was not reused. The receiver writes on its engine thread, between
steps, and only while the request still holds the pages.

Cached state is never the only copy of anything. A failed transfer or fetch does not fail the request: the
receiver recomputes what is missing.
"""
