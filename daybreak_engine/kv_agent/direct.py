"""Reads a peer's KV cache straight into this one through Mooncake, where both have the same memory layout.

No byte is converted or staged on the host, so there is no checksum beyond the link's own. The source is not
pinned: `kvstore.client` checks afterwards that its blocks were not replaced during the read.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.mesh.rpc import Channels
from daybreak_core.settings import Settings
from daybreak_engine.kv_agent.calls import Cached, Load
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.scheduler.runner_kv import Place
from kvstore.frame import FrameError, FrameHeader, FrameKind
from kvstore.mooncake import READ_SECONDS, MooncakeEngine, MooncakeTransport
from kvstore.shards import Selections
from kvstore.transport import Transport

logger = logging.getLogger(__name__)

# A read may take READ_SECONDS, and as long again as its bytes need at this rate.
SLOWEST_BYTES_PER_SECOND = 10e6
# Mooncake reports a failed batch while other parts of it may still be arriving, and cannot cancel them. So
# the pages stay out of use for this long.
QUARANTINE_SECONDS = 60.0
_RANGES_PER_READ = 256  # Mooncake's TCP transport has a bounded queue for each peer.
_KINDS = FrameKind.BLOCK, FrameKind.STATE_CHECKPOINT

Addresses = NDArray[np.uint64]


class DirectMemory:
    """Registers a KV cache with Mooncake, and translates between its places and memory addresses."""

    def __init__(self, engine: MooncakeEngine, pools: Pools, selections: Selections, device: str) -> None:
        self.engine = engine
        self.formats: dict[FrameKind, bytes] = {}
        # For each kind, where each state's first block or slot is, and how large each of them is.
        self._starts: dict[FrameKind, Addresses] = {}
        self._sizes: dict[FrameKind, Addresses] = {}
        for kind, regions in pools.regions().items():
            for region in regions:
                engine.register(region.address, region.states * region.items * region.size)
            states = [(r.address + n * r.items * r.size, r.size) for r in regions for n in range(r.states)]
            self._starts[kind], self._sizes[kind] = np.array(states, np.uint64).T
            layout = device, type(pools).__name__, int(kind), self._sizes[kind].tolist(), selections[kind]
            self.formats[kind] = sha256(repr(layout).encode()).digest()[:16]
        self._scratch = np.zeros(8, np.uint8)
        engine.register(self._scratch.ctypes.data, len(self._scratch))
        self.probed: set[str] = set()  # The segments that have been read, and have not failed since.

    def offer(self, found: Sequence[Cached], formats: Sequence[bytes]) -> pb.Locations | None:
        """Return the locations of the first entries of `found` that a caller with `formats` can read."""
        alike = list(takewhile(lambda cached: self.formats.get(cached.place.kind) in formats, found))
        if not alike:
            return None
        starts = {kind: addresses.tolist() for kind, addresses in self._starts.items()}
        return pb.Locations(
            segment=self.engine.segment,
            numbers=[cached.place.number for cached in alike],
            stamps=[cached.stamp for cached in alike],
            block_regions=starts.get(FrameKind.BLOCK, []),
            slot_regions=starts.get(FrameKind.STATE_CHECKPOINT, []),
        )

    async def probe(self, locations: pb.Locations) -> bool:
        """Return whether the peer's memory can be read at all, by reading a byte the first time.

        A peer behind a firewall then costs neither pages in quarantine nor a recompute.
        """
        if locations.segment not in self.probed:
            source = [*locations.block_regions, *locations.slot_regions][:1]
            arguments = locations.segment, [self._scratch.ctypes.data], source, [1]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_SECONDS):
                    if await asyncio.wrap_future(self.engine.threads.submit(self.engine.read, *arguments)):
                        self.probed.add(locations.segment)
        return locations.segment in self.probed

    def ranges(self, places: Sequence[Place], locations: pb.Locations) -> Addresses:
        """Return the byte ranges that copy `locations` to `places`, as rows of (target, source, size).

        Blocks that follow each other in both caches make one range.
        """
        found = []
        for kind, regions in zip(_KINDS, (locations.block_regions, locations.slot_regions), strict=True):
            pairs = [(p.number, n) for p, n in zip(places, locations.numbers, strict=False) if p.kind is kind]
            if not pairs:
                continue
            if len(regions) != len(self._starts.get(kind, ())):
                raise FrameError("the peer's KV cache has another layout")
            numbers = np.array(sorted(pairs), np.uint64)
            firsts = np.flatnonzero(np.r_[True, (np.diff(numbers, axis=0) != 1).any(axis=1)])
            lengths = np.diff(firsts, append=len(numbers)).astype(np.uint64)
            sizes = self._sizes[kind][:, None]
            targets = self._starts[kind][:, None] + numbers[firsts, 0] * sizes
            sources = np.array(regions, np.uint64)[:, None] + numbers[firsts, 1] * sizes
            found.append(np.stack([targets, sources, lengths * sizes], axis=-1).reshape(-1, 3))
        return np.concatenate(found)

    def copy(self, segment: str, ranges: Addresses) -> bool:
        """Read `ranges` from a peer, and return whether all arrived. Runs on one of the engine's threads."""
        for start in range(0, len(ranges), _RANGES_PER_READ):
            if not self.engine.read(segment, *ranges[start : start + _RANGES_PER_READ].T.tolist()):
                return False
        return True


class DirectLoad:
    """Implements `kvstore.client.DirectReader` for one `Load`.

    `running` ends with the load. `track` is given each future that ends before the load's places may be
    reused, and `wait` returns when they may be written.
    """

    def __init__(
        self,
        memory: DirectMemory,
        call: Load,
        running: asyncio.Future[None],
        track: Callable[[asyncio.Future[Any]], None],
        wait: Callable[[], Awaitable[None]],
    ) -> None:
        self._memory, self._running, self._track, self._wait = memory, running, track, wait
        self._places = {header.name: place for header, place in zip(call.headers, call.places, strict=True)}
        self.unfinished_reads = 0

    def formats(self, address: str) -> Sequence[bytes]:
        return list(self._memory.formats.values()) if self._memory.engine.reaches(address) else ()

    async def read(self, address: str, headers: Sequence[FrameHeader], locations: pb.Locations) -> bool:
        memory, engine = self._memory, self._memory.engine
        if not await memory.probe(locations):
            logger.warning("%s.", engine.give_up(address, locations.segment))
            return False
        await self._wait()
        if self._running.done():  # This runs in a task of its own, which is about to be cancelled.
            raise FrameError("the load has ended")
        ranges = memory.ranges([self._places[header.name] for header in headers], locations)
        seconds = READ_SECONDS + int(ranges[:, 2].sum()) / SLOWEST_BYTES_PER_SECOND
        reading = asyncio.wrap_future(queued := engine.threads.submit(memory.copy, locations.segment, ranges))
        self._track(asyncio.create_task(_until_quiet(reading)))
        self.unfinished_reads += 1
        try:
            await asyncio.wait([reading], timeout=seconds)
        finally:
            # A frozen peer can hold all the threads for ever. A read that has not begun must then not keep
            # its pages pinned.
            queued.cancel()
        if not (reading.done() and reading.result()):
            memory.probed.discard(locations.segment)
            raise FrameError(engine.give_up(address, locations.segment))
        self.unfinished_reads -= 1
        return True


async def _until_quiet(reading: asyncio.Future[bool]) -> None:
    await asyncio.wait([reading])
    if not (reading.cancelled() or reading.result()):
        await asyncio.sleep(QUARANTINE_SECONDS)


def open_transports(
    settings: Settings, address: str, channels: Channels, pools: Pools, selections: Selections, device: str
) -> tuple[Transport, DirectMemory | None]:
    """Return the ways in which --kv-transport lets a process with a KV cache move KV.

    The first carries the stored format. The second reads like devices' caches, and is None without Mooncake.
    `address` is where peers call this process, and `device` is the type of the cache's device.
    """
    if settings.kv_transport == "grpc":
        return Transport(), None
    engine = MooncakeEngine(settings, address, device, pools.enter_device)
    return MooncakeTransport(engine, channels), DirectMemory(engine, pools, selections, device)
