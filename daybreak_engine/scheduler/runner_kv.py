"""Defines how the scheduler and KV transfers reach the memory of a runner's KV cache."""

from typing import Protocol


class RunnerKV(Protocol):
    """Copies KV blocks and recurrent state into, out of and within a runner's KV cache.

    They are read and written in a serialized form, the stored format, that is the same on every backend (see
    `kv_cache.pools`). A block is all layers' KV for `BLOCK_TOKENS` tokens. A slot holds one request's
    recurrent state, and a state checkpoint is a copy of a slot.

    Only the engine thread writes. Any thread may read, even during a step, so that a KV transfer never waits
    for a step. If the state was being overwritten meanwhile, the caller notices and discards the copy.
    """

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        """Return the KV of the first `tokens` tokens of a page's `block`-th block, for all layers.

        The bytes have the same format on every backend (see `kv_cache.pools`), and their size is proportional
        to `tokens`.
        """

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        """Write a full or partial block, as `read_block` returned it, into a page's `block`-th block."""

    def read_slot(self, slot: int) -> bytes:
        """Return the recurrent state in a slot, as bytes whose format is the same on every backend."""

    def write_slot(self, slot: int, data: bytes | memoryview) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...

    def clear_slot(self, slot: int) -> None: ...
