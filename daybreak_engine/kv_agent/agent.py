"""Implements the KV agent of one KV cache: batched copies on its own threads, overlapped with the network."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from daybreak_core.tasks import discard
from daybreak_engine.kv_agent.backoff import SLOWED_SHARE, Backoff
from daybreak_engine.kv_agent.calls import BATCH_BYTES, Load, Read, Settle, Write, Written
from daybreak_engine.kv_agent.direct import DirectLoad, DirectMemory
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.scheduler.runner_kv import Place
from kvstore.client import IN_PLACE, TRANSFER_ERRORS, FetchClient, FetchOptions, Frames, describe
from kvstore.frame import FrameKind, Payload
from kvstore.shards import Selections
from kvstore.wire import INLINE_BYTES

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Most of these threads only wait, for a ticket or for the copy stream.
COPY_THREADS = 8
# Each large load buffers two batches, so this bounds the memory. A stalled peer holds up only its own loads.
LARGE_LOADS_PER_PEER = 4


class KVAgent:
    """Implements `Agent` for the KV cache `pools`, which holds the part `selections` of the model's KV.

    Use it on one event loop. `count(address, size)` is called for the bytes that arrive from another service.
    """

    def __init__(
        self,
        pools: Pools,
        selections: Selections,
        client: FetchClient,
        direct: DirectMemory | None,
        count: Callable[[str, int], None],
    ) -> None:
        self.direct = direct
        self._pools, self._selections, self._client, self._count = pools, selections, client, count
        self._threads = ThreadPoolExecutor(COPY_THREADS, "kv", pools.enter_device)
        # For each call id, all that may still write to the call's places.
        self._writers: defaultdict[int, set[asyncio.Future[Any]]] = defaultdict(set)
        self._limits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._backoff = Backoff()

    async def read(self, call: Read) -> list[memoryview]:
        try:
            return await self._copy(call.places, call.after, partial(self._pools.read, call.places))
        except Exception:
            logger.exception("A copy out of the KV cache failed.")
            return []

    async def write(self, call: Write) -> Written:
        try:
            await asyncio.shield(self._start_write(call, call.places, call.payloads))
        except Exception as error:
            return _failed_copy(0, error)
        return Written(len(call.places))

    async def load(self, call: Load) -> Written:
        with self._loading(call) as direct:
            options = FetchOptions(
                (lambda size: None) if call.sibling else partial(self._count, call.address),
                call.is_copy,
                # A sibling holds the same shard, so all that it has is wanted.
                {} if call.sibling else self._selections,
                direct,
                call.silence_seconds,
                call.sibling,
                is_internal=bool(call.sibling),
            )
            is_large = self._size(call.places) > INLINE_BYTES
            limit = self._limits.setdefault(call.address, asyncio.Semaphore(LARGE_LOADS_PER_PEER))
            async with (
                limit if is_large else contextlib.nullcontext(),
                contextlib.aclosing(self._client.read(call.address, call.headers, options)) as frames,
            ):
                return await self._store(call, frames)

    async def settle(self, call: Settle) -> None:
        while writers := self._writers.get(call.id):
            await asyncio.wait(writers)

    async def wait_for(self, ticket: int) -> None:
        """Wait until the device has finished the work that `ticket` stands for."""
        if not self._pools.has_finished(ticket):
            await asyncio.wrap_future(self._threads.submit(self._pools.wait_for, ticket))

    def is_quick(self, places: Sequence[Place], after: int) -> bool:
        """Return whether a copy to or from `places` is so cheap that it runs on the event loop."""
        pools = self._pools
        return pools.is_host_memory and pools.has_finished(after) and self._size(places) <= INLINE_BYTES

    async def _store(self, call: Load, frames: Frames) -> Written:
        """Write `frames` to the call's places. One batch is received while the one before is written."""
        received = submitted = written = size = 0
        places: list[Place] = []
        payloads: list[Payload] = []
        writing: asyncio.Future[None] | None = None
        fault, started_at, paused = "", time.monotonic(), 0.0

        async def flush() -> None:
            nonlocal submitted, written, size, places, payloads, writing
            if writing:
                await asyncio.shield(writing)
            written, submitted = submitted, received
            writing = self._start_write(call, places, payloads) if places else None
            places, payloads, size = [], [], 0

        try:
            try:
                async for _, payload in frames:
                    if payload is not IN_PLACE:
                        places.append(call.places[received])
                        payloads.append(payload)
                        size += len(payload)
                    received += 1
                    if call.backs_off and payload is not IN_PLACE:
                        paused += await self._backoff.after(len(payload))
                    if size >= BATCH_BYTES:
                        await flush()
            except TRANSFER_ERRORS as error:
                fault = describe(error)
            await flush()  # This starts the last write, and the next call waits for it.
            await flush()
        except Exception as error:
            return _failed_copy(written, error)
        return Written(written, fault, paused > SLOWED_SHARE * (time.monotonic() - started_at))

    @contextlib.contextmanager
    def _loading(self, call: Load) -> Iterator[DirectLoad | None]:
        """Count a load as a writer until it ends, and yield its reader of peers' memory, if there is one."""
        running: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._track(call.id, running)
        track, wait = partial(self._track, call.id), partial(self.wait_for, call.after)
        try:
            yield DirectLoad(self.direct, call, running, track, wait) if self.direct else None
        finally:
            running.set_result(None)

    def _start_write(
        self, call: Write | Load, places: Sequence[Place], payloads: Sequence[Payload]
    ) -> asyncio.Future[None]:
        """Start a write. Shield the result, because a cancelled future would hide that the copy goes on."""
        writing = self._copy(places, call.after, partial(self._pools.write, places, payloads))
        if not writing.done():
            self._track(call.id, writing)
        return writing

    def _copy(self, places: Sequence[Place], after: int, copy: Callable[[], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if self.is_quick(places, after):
            (done := loop.create_future()).set_result(copy())
            return done

        def wait_and_copy() -> T:
            # The host waits, and not the copy stream, so that other transfers go on meanwhile.
            self._pools.wait_for(after)
            return copy()

        return loop.run_in_executor(self._threads, wait_and_copy)

    def _track(self, call_id: int, writer: asyncio.Future[Any]) -> None:
        def forget(_: object) -> None:
            discard(writer)
            self._writers[call_id].discard(writer)
            if not self._writers[call_id]:
                del self._writers[call_id]

        self._writers[call_id].add(writer)
        writer.add_done_callback(forget)

    def _size(self, places: Sequence[Place]) -> int:
        token_bytes, slot_bytes = self._pools.token_bytes, self._pools.slot_bytes
        return sum(p.tokens * token_bytes if p.kind is FrameKind.BLOCK else slot_bytes for p in places)


def _failed_copy(frames: int, error: Exception) -> Written:
    """Report a copy that raised, for example for lack of memory. A broken device also fails its steps."""
    logger.error("A copy into the KV cache failed.", exc_info=error)
    return Written(frames, repr(error))
