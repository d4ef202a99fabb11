"""Provides the KV cache access of `ToyRunner`."""

import numpy as np

from kvstore.keys import BLOCK_TOKENS


class ToyKV:
    """Implements `RunnerKV` on the toy's arrays: [pages, tokens, width] and [slots, width]."""

    def __init__(self, pool, slots):
        self.pool, self.slots = pool, slots

    def read_block(self, page, block, tokens):
        return self.pool[page, block * BLOCK_TOKENS :][:tokens].tobytes()

    def write_block(self, page, block, data):
        rows = np.frombuffer(data, np.int64).reshape(-1, self.pool.shape[2])
        self.pool[page, block * BLOCK_TOKENS :][: len(rows)] = rows

    def read_slot(self, slot):
        return self.slots[slot].tobytes()

    def write_slot(self, slot, data):
        self.slots[slot] = np.frombuffer(data, np.int64)

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def clear_slot(self, slot):
        self.slots[slot] = 0
