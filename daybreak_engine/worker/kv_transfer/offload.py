"""Saves KV blocks and recurrent state checkpoints to host memory, disk and the KV store services.

Saving runs in the background, reads outside the engine thread, and pins no pages. A block that is evicted
from the KV cache before its turn is simply not saved.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import Request
from kvstore.client import Frames
from kvstore.eviction import Entry, weight_of_use
from kvstore.fetch import KVSource
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS
from kvstore.placement import StorePool
from kvstore.servicer import MAX_BATCH_FRAMES
from kvstore.tiers import Tiers

MAX_CONCURRENT_SAVES = 4
MAX_WAITING = 1024
GROWTH_BLOCKS = 16


def next_save(blocks: int) -> int:
    """Return the length in blocks at which a running request's KV is next offloaded.

    `blocks` is the request's length at its last offload. It must grow by GROWTH_BLOCKS or by an eighth,
    whichever is more.
    """
    return blocks + max(GROWTH_BLOCKS, blocks // 8)


class Offloader:
    """Copies requests' KV blocks to this worker's memory and disk and to the KV store services.

    Nothing is queued if there is no such place to copy to. If more than MAX_WAITING requests are queued, the
    oldest is dropped. `read_cached` returns a batch of the first frames that it is asked for, from the KV
    cache.
    """

    def __init__(
        self,
        engine: EngineCore,
        tiers: Tiers,
        pool: StorePool,
        read_cached: Callable[[Sequence[FrameHeader]], Awaitable[list[memoryview]]],
    ) -> None:
        self._kv_cache, self._runner = engine.kv_cache_manager, engine.runner
        self._tiers = tiers
        self._read_cached = read_cached
        self._pool = pool
        self._waiting: dict[Request, None] = {}
        self._wake = asyncio.Event()
        self._enqueued_blocks: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._saving = 0

    @property
    def unfinished(self) -> int:
        """The number of requests whose KV blocks are queued for offloading, or are being offloaded."""
        return self._saving + len(self._waiting)

    def on_progress(self, request: Request) -> None:
        """Queue a running request's KV for offloading, on the first call and whenever it has grown enough.

        Saving only at the end could be too late, because a full worker reuses a request's pages as soon as it
        finishes.
        """
        enqueued = self._enqueued_blocks.get(request, 0)
        if not enqueued or request.num_full_blocks >= next_save(enqueued):
            self._enqueue(request, request.num_full_blocks)

    def on_finish(self, request: Request) -> None:
        """Queue an ended request's KV blocks for offloading, unless all of them were queued before."""
        self._enqueue(request, len(request.key_chain.keys))

    async def run(self) -> None:
        """Offload the KV blocks of queued requests, a few requests at a time. Runs until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for _ in range(MAX_CONCURRENT_SAVES):
                tasks.create_task(self._work())

    def _enqueue(self, request: Request, blocks: int) -> None:
        if blocks > self._enqueued_blocks.get(request, 0) and (self._tiers.exist or self._pool.nodes()):
            self._enqueued_blocks[request] = blocks
            self._waiting[request] = None
            if len(self._waiting) > MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
            self._wake.set()

    async def _work(self) -> None:
        while True:
            while not self._waiting:
                self._wake.clear()
                await self._wake.wait()
            del self._waiting[request := next(iter(self._waiting))]
            self._saving += 1
            entries = self._entries(request)
            saves = [self._pool.keep(entries)]
            if self._tiers.exist:
                saves.append(self._keep_here(entries))
            await asyncio.gather(*saves)
            self._saving -= 1

    def _entries(self, request: Request) -> list[Entry]:
        """List what to offload for a request: its cached KV blocks in order, then their state checkpoints.

        The blocks end at the first that this worker no longer has. Each entry has a weight, which decides how
        long a cache keeps it. A recurrent model's checkpoint takes space but saves no further compute, so its
        size lowers the weight of all the request's entries.
        """

        def is_here(key: bytes) -> bool:
            return self._kv_cache.has(FrameKind.BLOCK, key) or self._tiers.has(FrameKind.BLOCK.of(key))

        keys = list(takewhile(is_here, request.key_chain.keys))
        if not keys:
            return []
        block, state_checkpoint = self._runner.block_bytes, self._runner.state_checkpoint_bytes
        paged = max(1, len(keys) * block)
        weight = weight_of_use(len(keys) * BLOCK_TOKENS, request.priority, paged / (paged + state_checkpoint))
        return [Entry(FrameKind.BLOCK.of(key), block, depth, weight) for depth, key in enumerate(keys)] + [
            Entry(FrameKind.STATE_CHECKPOINT.of(key), state_checkpoint, depth, weight)
            for depth, key in enumerate(keys, 1)
            if self._kv_cache.has(FrameKind.STATE_CHECKPOINT, key)
        ]

    async def _keep_here(self, entries: list[Entry]) -> None:
        await self._tiers.keep(entries, KVSource("the pools", self._read_pools))

    async def _read_pools(self, headers: Sequence[FrameHeader]) -> Frames:
        done = 0
        while done < len(headers):
            wanted = headers[done : done + MAX_BATCH_FRAMES]
            if not (payloads := await self._read_cached(wanted)):
                return
            for frame in zip(wanted, payloads, strict=False):
                yield frame
            done += len(payloads)
