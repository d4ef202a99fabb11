"""Fetches a sequence of KV blocks from several peers or cache tiers at once, and yields them in order.

Each block travels as a frame: its bytes with a checksummed header. If a source's transfer fails,
`gather_frames` logs that and asks another source. If there is none, the sequence ends early and the caller
recomputes the rest.
"""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import grpc

from daybreak.v1.kvstore_pb2 import FetchRequest
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.tasks import discard
from kvstore import wire
from kvstore.frame import Frame, FrameError, FrameHeader
from kvstore.lookup import IndexLookup
from kvstore.mooncake import MooncakeTransport
from kvstore.transport import Transport
from kvstore.wire import FrameAssembler

logger = logging.getLogger(__name__)

# A fetch reads only frames that already exist, so after this long a silence, recomputing is the better bet.
# The channel's keepalive notices a frozen or unreachable peer sooner, within 3.5 s.
SILENCE_SECONDS = 10.0
# How many bytes one source may read ahead of the frame that is due next.
AHEAD_BYTES = 16 << 20
TRANSFER_ERRORS = (grpc.aio.AioRpcError, FrameError, TimeoutError)

Frames = AsyncGenerator[Frame, None]
# Yields the requested frames in order, up to the first miss. It may raise one of TRANSFER_ERRORS.
Reader = Callable[[Sequence[FrameHeader]], Frames]


@dataclass(frozen=True, eq=False)
class KVSource:
    """Represents one place from which KV blocks can be read, such as a peer or a local cache tier.

    `name` is for logs.
    """

    name: str
    read: Reader
    distance: int = 0  # The source with the lowest distance is preferred, and equals share the work.
    on_use: Callable[[], None] = lambda: None  # Called for each frame that this source delivers.


def describe(fault: Exception) -> str:
    """Return the reason for a failed transfer, for the log."""
    return (fault.details() if isinstance(fault, grpc.aio.AioRpcError) else str(fault)) or "it timed out"


async def gather_frames(headers: Sequence[FrameHeader], sources: Sequence[Sequence[KVSource]]) -> Frames:
    """Fetch the KV blocks that `headers` name, and yield each as (header, payload), in order.

    `sources[i]` lists the sources that should have block i. The iteration stops at the first block that none
    of its sources delivers. The blocks are divided among the sources, which are read concurrently with one
    call each. Each block goes to the source with the lowest `distance`, and then the fewest blocks so far,
    but a source that has had a miss comes last. When a source lacks a block or fails with one of
    `TRANSFER_ERRORS`, the remaining blocks are divided again. Any other exception is raised.
    """
    done = 0
    failed: set[KVSource] = set()
    lacked: dict[KVSource, int] = {}  # For each source that had a miss, the position of its latest one.
    while True:
        shares: dict[KVSource, list[FrameHeader]] = defaultdict(list)
        turns: list[KVSource] = []
        for position in range(done, len(headers)):
            able = [s for s in sources[position] if s not in failed and lacked.get(s) != position]
            if not able:
                break
            turns.append(min(able, key=lambda s: (s in lacked, s.distance, len(shares.get(s, ())))))
            shares[turns[-1]].append(headers[position])
        if not turns:
            return
        readers = {source: _ReadAhead(source, share) for source, share in shares.items()}
        try:
            for source in turns:
                arrival = await readers[source].queue.get()
                if arrival is None:
                    lacked[source] = done
                    break
                if isinstance(arrival, Exception):
                    if not isinstance(arrival, TRANSFER_ERRORS):
                        raise arrival
                    message = "A fetch from %s failed: %s. Blocks that no other source has are recomputed."
                    logger.warning(message, source.name, describe(arrival))
                    failed.add(source)
                    break
                done += 1
                source.on_use()
                yield arrival
        finally:
            for reader in readers.values():
                discard(reader.task)


class _ReadAhead:
    """Prefetches the KV blocks that were assigned to one source into a bounded queue.

    After the last block, the queue gets None, or the exception that ended the read.
    """

    def __init__(self, source: KVSource, share: list[FrameHeader]) -> None:
        self.queue: asyncio.Queue[Frame | Exception | None] = asyncio.Queue(
            AHEAD_BYTES // (share[0].size or AHEAD_BYTES) + 1
        )
        self.task = asyncio.create_task(self._run(source, share))

    async def _run(self, source: KVSource, share: list[FrameHeader]) -> None:
        end = None
        try:
            async with contextlib.aclosing(source.read(share)) as frames:
                async for frame in frames:
                    await self.queue.put(frame)
        except Exception as error:
            end = error
        await self.queue.put(end)


class Fetcher:
    """Fetches KV blocks from other workers and store nodes, and counts the bytes and cache hits."""

    def __init__(self, node: Node, transport: Transport) -> None:
        self.bytes_received = 0
        self.bytes_from: dict[str, int] = {}  # By the sender's address.
        self.hits = Counter[str]()  # Frames fetched for requests, by the role of their source.
        self.lookup = IndexLookup(node)
        self.transport = transport
        self._node = node

    def count(self, address: str, size: int) -> None:
        """Add `size` to the bytes received from `address`, and to the total from all peers."""
        if address not in self.bytes_from:  # When a new sender appears, forget those that have left the mesh.
            listed = {member.address for member in self._node.members.all()}
            self.bytes_from = {a: total for a, total in self.bytes_from.items() if a in listed} | {address: 0}
        self.bytes_from[address] += size
        self.bytes_received += size

    async def locate(self, headers: Sequence[FrameHeader], members: Sequence[Member]) -> list[list[KVSource]]:
        """Look up in Redis which of the services `members` hold each KV block in `headers`.

        Return one list of sources per block, for `gather_frames`. Each source's `distance` makes that
        function prefer services in this service's network zone, and then workers over store nodes. If Redis
        is unreachable, every list is empty.
        """
        zone = self._node.members.me.zone
        sources = {
            member.id: KVSource(
                member.id,
                partial(self.read, member.address, is_copy=False),
                # A worker's blocks are in memory, and a store node's may be on disk.
                distance=1 + 2 * (member.zone != zone) + (member.role == "kvstore"),
                on_use=partial(self.hits.update, [member.role]),
            )
            for member in members
        }
        holders = await self.lookup.holders([header.name for header in headers], members)
        return [[sources[member.id] for member in found] for found in holders]

    async def read(self, address: str, headers: Sequence[FrameHeader], is_copy: bool = True) -> Frames:
        """Fetch the KV blocks that `headers` name from the peer at `address`, and yield them in order.

        The iteration stops at the first block that the peer lacks. A failed call, a damaged block or
        `SILENCE_SECONDS` without a message raises one of `TRANSFER_ERRORS`. `is_copy`, the default, means
        that the blocks are wanted for storage and not for a request, so the peer does not count cache hits.
        """
        request = FetchRequest(
            names=[header.name for header in headers],
            transport=self.transport.preferred_for(address),
            is_copy=is_copy,
        )
        assembler = FrameAssembler(headers)
        call = wire.call(self._node.channels.get(address), request)
        messages = aiter(call)
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    if (message := await anext(messages, None)) is None:
                        return
                    chunk = await self.transport.receive(address, *wire.decode(message))
                for header, payload in assembler.feed(chunk):
                    self.count(address, len(payload))
                    yield header, payload
        finally:
            call.cancel()


def open_transport(settings: Settings, node: Node) -> Transport:
    """Return the transport that --kv-transport selects."""
    return Transport() if settings.kv_transport == "grpc" else MooncakeTransport(settings, node)
