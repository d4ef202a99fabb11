"""Copies finished state from a worker's pools to its own tiers and to the store nodes, in the background.

It reads beside the engine's thread and holds no page. What is evicted before its turn goes unsaved.
"""

import asyncio
from collections.abc import Sequence as Values
from itertools import takewhile
from weakref import WeakKeyDictionary

from daybreak_engine.engine import Engine
from daybreak_engine.scheduler.request import Sequence
from kvstore.eviction import Entry, worth_of_use
from kvstore.fetch import Frames, Source
from kvstore.frame import Kind, Label
from kvstore.keys import BLOCK_TOKENS
from kvstore.placement import Pool
from kvstore.tiers import Tiers

CONCURRENT_SEQUENCES = 4
MOST_WAITING = 1024
GROWTH_BLOCKS = 16


def next_save(blocks: int) -> int:
    """A reply is saved again when its sequence has grown by GROWTH_BLOCKS, and by an eighth."""
    return blocks + max(GROWTH_BLOCKS, blocks // 8)


class Offloader:
    def __init__(self, engine: Engine, tiers: Tiers, pool: Pool) -> None:
        self._cache, self._runner = engine.cache, engine.runner
        self._tiers = tiers
        self._pool = pool
        self._waiting: dict[Sequence, None] = {}
        self._wake = asyncio.Event()
        self._noted_at: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._saving = 0

    @property
    def unfinished(self) -> int:
        return self._saving + len(self._waiting)

    def note_progress(self, sequence: Sequence) -> None:
        """Its pages are safe only while it runs: a full worker reuses them as soon as it ends."""
        noted = self._noted_at.get(sequence, 0)
        if not noted or sequence.blocks >= next_save(noted):
            self._note(sequence, sequence.blocks)

    def note_end(self, sequence: Sequence) -> None:
        self._note(sequence, len(sequence.chain.keys))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(CONCURRENT_SEQUENCES):
                tasks.create_task(self._work())

    def _note(self, sequence: Sequence, blocks: int) -> None:
        if blocks > self._noted_at.get(sequence, 0) and (self._tiers.exist or self._pool.nodes()):
            self._noted_at[sequence] = blocks
            self._waiting[sequence] = None
            if len(self._waiting) > MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
            self._wake.set()

    async def _work(self) -> None:
        while True:
            while not self._waiting:
                self._wake.clear()
                await self._wake.wait()
            del self._waiting[sequence := next(iter(self._waiting))]
            self._saving += 1
            entries = self._entries(sequence)
            saves = [self._pool.keep(entries)]
            if self._tiers.exist:
                saves.append(self._keep_here(entries))
            await asyncio.gather(*saves)
            self._saving -= 1

    def _entries(self, sequence: Sequence) -> list[Entry]:
        """The chain from its start, then its snapshots. Those of a chain count against its worth."""

        def is_here(key: bytes) -> bool:
            return self._cache.has(Kind.BLOCK, key) or self._tiers.has(Kind.BLOCK.of(key))

        keys = list(takewhile(is_here, sequence.chain.keys))
        if not keys:
            return []
        block, snapshot = self._runner.block_bytes, self._runner.snapshot_bytes
        paged = max(1, len(keys) * block)
        worth = worth_of_use(len(keys) * BLOCK_TOKENS, sequence.priority, paged / (paged + snapshot))
        return [Entry(Kind.BLOCK.of(key), block, depth, worth) for depth, key in enumerate(keys)] + [
            Entry(Kind.SNAPSHOT.of(key), snapshot, depth, worth)
            for depth, key in enumerate(keys, 1)
            if self._cache.has(Kind.SNAPSHOT, key)
        ]

    async def _keep_here(self, entries: list[Entry]) -> None:
        await self._tiers.keep(entries, Source("the pools", self._read_pools))

    async def _read_pools(self, labels: Values[Label]) -> Frames:
        for label in labels:
            if (payload := await asyncio.to_thread(self._cache.read, label.kind, label.key)) is None:
                return
            yield label, payload
