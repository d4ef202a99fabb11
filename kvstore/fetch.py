"""The receiving end of a fetch: a run of frames from several holders at once, in order.

Nothing here raises for a holder's fault. The frames just end early, and the rest is computed.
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
from kvstore.frame import Frame, FrameError, Label
from kvstore.lookup import Lookup
from kvstore.mooncake import MooncakeTransport
from kvstore.transport import Transport
from kvstore.wire import Unpacker

logger = logging.getLogger(__name__)

# A fetch reads only what is ready, so a silence this long means that computing is the better bet.
SILENCE_SECONDS = 10.0
# How far one holder may run ahead of the frame that is due.
AHEAD_BYTES = 16 << 20
FAULTS = (grpc.aio.AioRpcError, FrameError, TimeoutError)

Frames = AsyncGenerator[Frame, None]
# The frames in the order given, up to the first that is gone. It may raise one of FAULTS.
Reader = Callable[[Sequence[Label]], Frames]


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    read: Reader
    distance: int = 0  # The nearest is preferred, and equals share the work.
    on_use: Callable[[], None] = lambda: None  # For each frame that is passed on.


def describe(fault: Exception) -> str:
    return (fault.details() if isinstance(fault, grpc.aio.AioRpcError) else str(fault)) or "it fell silent"


async def gather(labels: Sequence[Label], sources: Sequence[Sequence[Source]]) -> Frames:
    """The frames in order, up to the first that none of its sources can give.

    Each source is called once, for all of its share. Only when one fails are the rest shared out anew.
    """
    done = 0
    failed: set[Source] = set()
    lacked: dict[Source, int] = {}  # The last position at which each one's frames ended.
    while True:
        shares: dict[Source, list[Label]] = defaultdict(list)
        turns: list[Source] = []
        for position in range(done, len(labels)):
            able = [s for s in sources[position] if s not in failed and lacked.get(s) != position]
            if not able:
                break
            turns.append(min(able, key=lambda s: (s in lacked, s.distance, len(shares.get(s, ())))))
            shares[turns[-1]].append(labels[position])
        if not turns:
            return
        lanes = {source: _Lane(source, share) for source, share in shares.items()}
        try:
            for source in turns:
                arrival = await lanes[source].queue.get()
                if arrival is None:
                    lacked[source] = done
                    break
                if isinstance(arrival, Exception):
                    if not isinstance(arrival, FAULTS):
                        raise arrival
                    message = "A fetch from %s failed: %s. What no other holder has is computed."
                    logger.warning(message, source.name, describe(arrival))
                    failed.add(source)
                    break
                done += 1
                source.on_use()
                yield arrival
        finally:
            for lane in lanes.values():
                discard(lane.task)


class _Lane:
    """Reads one source's share ahead. The queue gets its frames, and then None or what went wrong."""

    def __init__(self, source: Source, share: list[Label]) -> None:
        self.queue: asyncio.Queue[Frame | Exception | None] = asyncio.Queue(
            AHEAD_BYTES // (share[0].size or AHEAD_BYTES) + 1
        )
        self.task = asyncio.create_task(self._run(source, share))

    async def _run(self, source: Source, share: list[Label]) -> None:
        end = None
        try:
            async with contextlib.aclosing(source.read(share)) as frames:
                async for frame in frames:
                    await self.queue.put(frame)
        except Exception as error:
            end = error
        await self.queue.put(end)


class Fetcher:
    """One service's reads from its peers."""

    def __init__(self, node: Node, transport: Transport) -> None:
        self.bytes_received = 0
        self.bytes_from: dict[str, int] = {}  # By the sender's address.
        self.hits = Counter[str]()  # Frames that came for a request, by the holder's role.
        self.lookup = Lookup(node)
        self.transport = transport
        self._node = node

    def count(self, address: str, size: int) -> None:
        if address not in self.bytes_from:  # A new sender is the time to forget those that have left.
            listed = {member.address for member in self._node.members.all()}
            self.bytes_from = {a: total for a, total in self.bytes_from.items() if a in listed} | {address: 0}
        self.bytes_from[address] += size
        self.bytes_received += size

    async def locate(self, labels: Sequence[Label], members: Sequence[Member]) -> list[list[Source]]:
        """For each label, those of `members` that the index names. One's own zone is nearest."""
        zone = self._node.members.me.zone
        sources = {
            member.id: Source(
                member.id,
                partial(self.read, member.address, is_copy=False),
                # A worker's blocks are in memory, and a store node's may be on disk.
                distance=1 + 2 * (member.zone != zone) + (member.role == "kvstore"),
                on_use=partial(self.hits.update, [member.role]),
            )
            for member in members
        }
        holders = await self.lookup.holders([label.name for label in labels], members)
        return [[sources[member.id] for member in found] for found in holders]

    async def read(self, address: str, labels: Sequence[Label], is_copy: bool = True) -> Frames:
        """A `Reader`. The holder counts a copy as no hit."""
        request = FetchRequest(
            names=[label.name for label in labels],
            transport=self.transport.asked_of(address),
            is_copy=is_copy,
        )
        unpacker = Unpacker(labels)
        call = wire.call(self._node.channels.get(address), request)
        messages = aiter(call)
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    if (message := await anext(messages, None)) is None:
                        return
                    parcel = await self.transport.receive(address, *wire.decode(message))
                for label, payload in unpacker.feed(parcel):
                    self.count(address, len(payload))
                    yield label, payload
        finally:
            call.cancel()


def open_transport(settings: Settings, node: Node) -> Transport:
    return Transport() if settings.kv_transport == "grpc" else MooncakeTransport(settings, node)
