"""Provides the KV cache access of `ToyRunner`, and a fault for any KV cache."""

import numpy as np

from daybreak_engine.kv_cache.access import HostPools, StoredTensor
from kvstore.keys import BLOCK_TOKENS


class ToyKV(HostPools):
    """Presents the toy's arrays, [pages, tokens, width] and [slots, width], as a KV cache of one tensor."""

    def __init__(self, pool, slots):
        _, page_tokens, width = pool.shape
        blocks = pool.reshape(-1, BLOCK_TOKENS * width).view(np.uint8)
        states = slots.view(np.uint8) if len(slots) else np.empty((0, 0), np.uint8)
        super().__init__([StoredTensor(1, width * pool.itemsize)], page_tokens, blocks, states)


def lose_writes(pools, kind):
    """Make `pools` silently ignore what is written to its blocks, or to its slots."""
    scatter = pools._scatter
    pools._scatter = lambda written, *rest: None if written is kind else scatter(written, *rest)
