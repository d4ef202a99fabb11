"""Presents the KV cache shards of one data-parallel replica's ranks as a single `RunnerKV`."""

import numpy as np

from daybreak_engine.executor.world import World
from kvstore.keys import BLOCK_TOKENS


class ReplicaKV:
    """Implements `RunnerKV` in the worker process, by forwarding each call to the ranks of one replica.

    Each rank holds a shard of every KV block. Reading a block joins the shards, and writing one splits it.
    Each rank executes commands in order, so a write needs no answer, and a freed page may be reused at once.
    """

    def __init__(self, world: World, ranks: list[int]) -> None:
        self.world, self._ranks, first = world, ranks, world.info[ranks[0]]
        self.page_tokens: int = first["page_tokens"]
        self.block_bytes: int = BLOCK_TOKENS * first["token_bytes"]
        self.state_checkpoint_bytes: int = first["slot_bytes"]

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        ranks, block = self._ranks_holding(block)
        size = self.block_bytes // BLOCK_TOKENS
        return self._read(ranks, "block", [page, block, tokens], size, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        ranks, block = self._ranks_holding(block)
        self._write(ranks, "block", [page, block], data, len(data) * BLOCK_TOKENS // self.block_bytes)

    def read_slot(self, slot: int) -> bytes:
        return self._read(self._ranks, "slot", [slot], self.state_checkpoint_bytes, 1)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._write(self._ranks, "slot", [slot], data, 1)

    def copy_slot(self, source: int, target: int) -> None:
        self._tell_slots("copy_slot", source, target)

    def clear_slot(self, slot: int) -> None:
        self._tell_slots("clear_slot", slot)

    def _tell_slots(self, method: str, *arguments: int) -> None:
        for rank in self._ranks:
            if self.world.info[rank]["slot_spans"]:
                self.world.tell(rank, {"do": method, "arguments": arguments})

    def _ranks_holding(self, block: int) -> tuple[list[int], int]:
        """Return the ranks that store a page's `block`-th KV block, and the block's index on those ranks.

        Decode context parallelism divides each page's blocks among the ranks. Without it, the result is all
        the replica's ranks, and `block` unchanged.
        """
        width = self.world.config.dcp_size
        turn, block = divmod(block, self.page_tokens // width // BLOCK_TOKENS)
        return self._ranks[turn::width], block

    def _read(self, ranks: list[int], kind: str, arguments: list[int], size: int, scale: int) -> bytes:
        """Read a KV block or a recurrent state from `ranks`, and join their shards into one byte string.

        `kind` is "block" or "slot", and `arguments` go to each rank's `read_block` or `read_slot`. For a
        block, `size` is the bytes per token and `scale` the number of tokens. For a slot, `size` is its bytes
        and `scale` is 1. A shard that several ranks hold is taken from the first of them.
        """
        stored, asked, covered = bytearray(size * scale), [], set[int]()
        for rank in ranks:
            spans = self.world.info[rank][f"{kind}_spans"]
            if starts := {start for start, _ in spans} - covered:
                covered |= starts
                asked.append((spans, self.world.ask(rank, {"do": f"read_{kind}", "arguments": arguments})))
        for spans, future in reversed(asked):
            data = future.result()["data"].data
            for start, stop in spans:
                length = (stop - start) * scale
                stored[start * scale : stop * scale], data = data[:length], data[length:]
        return bytes(stored)

    def _write(
        self, ranks: list[int], kind: str, arguments: list[int], data: bytes | memoryview, scale: int
    ) -> None:
        """Split `data`, a KV block or a recurrent state, into shards, and send each of `ranks` its shard.

        `kind` is "block" or "slot", and `arguments` go to each rank's `write_block` or `write_slot`. `scale`
        is the number of tokens in a block, or 1 for a slot.
        """
        stored = np.frombuffer(data, np.uint8)
        for rank in ranks:
            if spans := self.world.info[rank][f"{kind}_spans"]:
                own = np.concatenate([stored[start * scale : stop * scale] for start, stop in spans])
                self.world.tell(rank, {"do": f"write_{kind}", "arguments": [*arguments, own]})
