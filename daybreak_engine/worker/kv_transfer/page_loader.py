"""Fills one request's pages with KV from elsewhere, and commits it to the prefix cache in batches.

The KV agent does the writing, in this process or in the ranks. This module makes sure that only intact frames
are committed, in order, and that the pages stay pinned until the last write to them has ended, even if the
request is cancelled.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Self

from daybreak_core.tasks import discard
from daybreak_engine.kv_agent.calls import BATCH_BYTES, Agent, Load, Settle, Write, Written
from daybreak_engine.scheduler.kv_transfers import KVLoad
from daybreak_engine.scheduler.request import Request
from daybreak_engine.scheduler.runner_kv import Place
from daybreak_engine.worker.engine_loop import EngineLoop, RequestHandle
from daybreak_engine.worker.kv_transfer.call_sizes import CallSizes
from daybreak_engine.worker.kv_transfer.peers import tail_place
from kvstore.client import IN_PLACE, SILENCE_SECONDS, Frames
from kvstore.fetch import Reader
from kvstore.frame import Frame, FrameError, FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS

# How long a write waits for an abandoned one to the same place, before its source counts as failed.
SETTLE_SECONDS = 5.0

_call_ids = count()


class _Reservation:
    """Tracks the writes to the pages of one admission of a request."""

    def __init__(self, load: KVLoad, agent: Agent, unpin: Callable[[], None]) -> None:
        self.load = load
        self.is_closed = False
        # The calls that may still write, each with its places and a future that ends with it.
        self.calls: dict[int, tuple[set[Place], asyncio.Future[None]]] = {}
        self._agent, self._unpin = agent, unpin
        self._settling: set[asyncio.Task[None]] = set()

    async def run(self, places: Sequence[Place], call: Callable[[int], Awaitable[Written]]) -> Written:
        """Make a call that writes to `places`, given its id, once no earlier call can write to them."""
        if earlier := [end for others, end in self.calls.values() if not others.isdisjoint(places)]:
            _, pending = await asyncio.wait(earlier, timeout=SETTLE_SECONDS)
            if pending:
                return Written(0, "an earlier write to its pages has not ended")
        if self.is_closed:
            return Written(0, "the request has given up its pages")
        number, written = next(_call_ids), None
        self.calls[number] = set(places), asyncio.get_running_loop().create_future()
        try:
            return (written := await call(number))
        finally:
            if written and not written.error and written.frames == len(places):
                self._retire(number)
            else:
                self._settling.add(task := asyncio.create_task(self._settle(number)))
                task.add_done_callback(self._settling.remove)

    async def _settle(self, number: int) -> None:
        await self._agent.settle(Settle(number))
        self._retire(number)

    def _retire(self, number: int) -> None:
        self.calls.pop(number)[1].set_result(None)
        if self.is_closed and not self.calls:
            self._unpin()


class PageLoader:
    """Reserves pages for the request of `handle`, and has `agent` write frames to them.

    Use it as a context manager, and end with `finish` or `compute_rest` for the request to run.
    """

    def __init__(
        self, handle: RequestHandle, engine_loop: EngineLoop, agent: Agent, call_sizes: CallSizes
    ) -> None:
        self.handle, self.request = handle, handle.request
        self.blocks = 0  # The request's full blocks that are in place, from the first on.
        self.failed_peers: set[str] = set()  # The addresses from which a `fetch` has ended with an error.
        self._engine_loop, self._agent = engine_loop, agent
        self._transfers = engine_loop.engine.transfers
        self._page_blocks = engine_loop.engine.runner.page_tokens // BLOCK_TOKENS
        self._call_sizes = call_sizes
        self._reservation: _Reservation | None = None
        self._committed = 0
        self._block_numbers: dict[bytes, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close(lambda request: None)

    @property
    def has_pages(self) -> bool:
        return self._reservation is not None

    async def reserve(self) -> None:
        """Queue the request in the engine, and wait until it has pages into which its KV can be loaded."""
        load, submit = KVLoad(self.request), self._engine_loop.submit
        self._reservation = _Reservation(
            load, self._agent, lambda: submit(partial(self._transfers.unpin, load))
        )
        # Queue time starts here. Until now the request waited for other workers.
        self.handle.queued_at, self.blocks, self._committed = time.monotonic(), 0, 0
        submit(partial(self._transfers.begin, load))
        await self.handle.until(lambda: load.fence is not None)
        self.blocks = self._committed = load.cached_blocks
        keys = self.request.key_chain.keys
        self._block_numbers = dict(zip(keys[self.blocks :], count(self.blocks)))

    async def fetch(
        self,
        address: str,
        headers: Sequence[FrameHeader],
        is_copy: bool = True,
        silence_seconds: float = SILENCE_SECONDS,
    ) -> Frames:
        """Have the frames `headers` fetched from a peer into their places, and yield each that has arrived.

        This is a `kvstore.fetch.Reader` whose payloads are IN_PLACE. The other arguments are `FetchOptions`.
        """
        reservation, fence = self._reserved()

        def load(own: Sequence[FrameHeader]) -> Awaitable[Written]:
            places = [self._place(reservation.load, header) for header in own]
            rest = places, own, fence, address, is_copy, silence_seconds, self._backs_off
            return reservation.run(places, lambda number: self._agent.load(Load(number, *rest)))

        groups = _groups(headers, lambda: self._call_sizes.next_size(self._backs_off))
        running: deque[tuple[Sequence[FrameHeader], asyncio.Future[Written]]] = deque()
        try:
            while True:
                in_flight = self._call_sizes.max_in_flight(self._backs_off)
                while len(running) < in_flight and (group := next(groups, None)):
                    running.append((group, asyncio.ensure_future(load(group))))
                if not running:
                    return
                group, call = running[0]
                written = await call
                running.popleft()
                arrived = group[: written.frames]
                self._call_sizes.record(sum(header.size or 0 for header in arrived), written.was_slowed)
                for header in arrived:
                    yield header, IN_PLACE
                if written.error:
                    self.failed_peers.add(address)
                    raise FrameError(written.error)
                if written.frames < len(group):
                    return
        finally:
            for _, call in running:
                discard(call)

    async def copy_from(self, read: Reader, headers: Sequence[FrameHeader]) -> Frames:
        """Write the frames that `read` yields in this process, and yield them as `fetch` does."""
        for group in _groups(headers, lambda: BATCH_BYTES):
            frames = [frame async for frame in read(group)]
            async for frame in self.write(frames):
                yield frame
            if len(frames) < len(group):
                return

    async def write(self, frames: Sequence[Frame]) -> Frames:
        """Write verified frames to their places and yield them as `fetch` does, or raise FrameError."""
        if frames:
            reservation, fence = self._reserved()
            places = [self._place(reservation.load, header) for header, _ in frames]
            rest = places, [memoryview(payload) for _, payload in frames], fence
            written = await reservation.run(places, lambda number: self._agent.write(Write(number, *rest)))
            if written.error:
                raise FrameError(written.error)
        for header, _ in frames:
            yield header, IN_PLACE

    async def commit(self, frames: Frames) -> list[FrameHeader]:
        """Commit the request's next full blocks as `frames` yields them, and return the other headers.

        Blocks that arrive together are committed by one command to the engine's thread.
        """
        others, loop = [], asyncio.get_running_loop()
        async with contextlib.aclosing(frames):
            async for header, _ in frames:
                if header.kind is FrameKind.BLOCK and self._block_numbers.get(header.key) == self.blocks:
                    if self.blocks == self._committed:
                        loop.call_soon(self._commit_blocks)
                    self.blocks += 1
                else:
                    others.append(header)
        return others

    def commit_state_checkpoint(self, key: bytes) -> None:
        """Cache the recurrent state that has arrived, as the checkpoint after the block `key`."""
        load = self._reserved()[0].load
        self._engine_loop.submit(partial(self._transfers.commit_state_checkpoint, load, key))

    async def flush(self) -> None:
        """Wait until the prefix cache has all the blocks that have arrived."""
        self._commit_blocks()
        await self._engine_loop.flush()

    def finish(self, token: int) -> None:
        """Let the request decode from `token` on. All its blocks and its tail must have arrived."""
        self._close(partial(self._transfers.finish, token=token))

    def unload(self) -> None:
        """Give the request's pages back. It may reserve pages again."""
        self._close(self._transfers.unload)

    def compute_rest(self) -> None:
        """Let the request run from its longest prefix in the cache, which includes what has arrived."""
        if self._reservation:
            self._close(self._transfers.end)
        else:
            self._engine_loop.submit(partial(self._engine_loop.engine.add, self.request))

    @property
    def _backs_off(self) -> bool:
        """Whether fetches should back off on a busy host, as they do while an accelerator runs requests.

        A CPU's steps take every core in any case, so a slower transfer would gain them little.
        """
        engine = self._engine_loop.engine
        return engine.runner.is_asynchronous and bool(engine.scheduler.running)

    def _reserved(self) -> tuple[_Reservation, int]:
        assert self._reservation and self._reservation.load.fence is not None
        return self._reservation, self._reservation.load.fence

    def _place(self, load: KVLoad, header: FrameHeader) -> Place:
        if header.kind is FrameKind.BLOCK and (number := self._block_numbers.get(header.key)) is not None:
            page, block = divmod(number, self._page_blocks)
            return Place(FrameKind.BLOCK, load.pages[page] * self._page_blocks + block)
        return tail_place(header.kind, load.pages, load.slot, self.request.num_tokens, self._page_blocks)

    def _commit_blocks(self) -> None:
        if self._reservation and self.blocks > self._committed:
            self._committed = self.blocks
            self._engine_loop.submit(partial(self._transfers.commit_blocks, self.request, self.blocks))

    def _close(self, then: Callable[[Request], None]) -> None:
        """Commit the last blocks, allow no more writes, and have the engine's thread call `then(request)`."""
        if not (reservation := self._reservation):
            return
        self._reservation, reservation.is_closed = None, True
        transfers, request, blocks, is_quiet = (
            self._transfers,
            self.request,
            self.blocks,
            not reservation.calls,
        )

        def close() -> None:
            transfers.commit_blocks(request, blocks)
            # Unpinning first lets `then` free the pages from the last to the first, as eviction prefers.
            if is_quiet:
                transfers.unpin(reservation.load)
            then(request)

        self._engine_loop.submit(close)


def _groups(headers: Sequence[FrameHeader], size: Callable[[], int]) -> Iterator[Sequence[FrameHeader]]:
    """Divide `headers` into runs, each of which ends once its frames have `size()` bytes."""
    start = total = 0
    for stop, header in enumerate(headers, 1):
        total += header.size or 0
        if total >= size() or stop == len(headers):
            yield headers[start:stop]
            start, total = stop, 0
