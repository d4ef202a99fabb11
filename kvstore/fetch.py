"""Fetches a sequence of KV blocks from several peers or cache tiers at once, and yields them in order.

Each block travels as a frame: its bytes with a checksummed header. If a source's transfer fails,
`gather_frames` logs that and asks another source. If there is none, the sequence ends early and the caller
recomputes the rest.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from kvstore.client import TRANSFER_ERRORS, FetchClient, FetchOptions, Frames, ReadAhead, describe
from kvstore.frame import FrameHeader
from kvstore.lookup import IndexLookup
from kvstore.mooncake import MooncakeEngine, MooncakeTransport
from kvstore.transport import Transport

logger = logging.getLogger(__name__)

# Yields the requested frames in order, up to the first miss. It may raise one of TRANSFER_ERRORS.
Reader = Callable[[Sequence[FrameHeader]], Frames]
# A `Reader` that is first given a peer's address.
PeerReader = Callable[[str, Sequence[FrameHeader]], Frames]


@dataclass(frozen=True, eq=False)
class KVSource:
    """Represents one place from which KV blocks can be read, such as a peer or a local cache tier.

    `name` is for logs.
    """

    name: str
    read: Reader
    distance: int = 0  # The source with the lowest distance is preferred, and equals share the work.
    on_use: Callable[[], None] = lambda: None  # Called for each frame that this source delivers.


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
        readers = {source: ReadAhead(source.read(share), share[0].size) for source, share in shares.items()}
        try:
            for source in turns:
                try:
                    arrival = await readers[source].next()
                except TRANSFER_ERRORS as error:
                    message = "A fetch from %s failed: %s. Blocks that no other source has are recomputed."
                    logger.warning(message, source.name, describe(error))
                    failed.add(source)
                    break
                if arrival is None:
                    lacked[source] = done
                    break
                done += 1
                source.on_use()
                yield arrival
        finally:
            for reader in readers.values():
                reader.close()


class Fetcher:
    """Fetches KV blocks from other workers and store nodes, and counts the bytes and cache hits."""

    def __init__(self, node: Node, transport: Transport) -> None:
        self.bytes_received = 0
        self.bytes_from: dict[str, int] = {}  # By the sender's address.
        self.hits = Counter[str]()  # Frames fetched for requests, by the role of their source.
        self.lookup = IndexLookup(node)
        self.transport = transport
        self.client = FetchClient(node.channels, transport)
        self._node = node

    def count(self, address: str, size: int) -> None:
        """Add `size` to the bytes received from `address`, and to the total from all peers."""
        if address not in self.bytes_from:  # When a new sender appears, forget those that have left the mesh.
            listed = {member.address for member in self._node.members.all()}
            self.bytes_from = {a: total for a, total in self.bytes_from.items() if a in listed} | {address: 0}
        self.bytes_from[address] += size
        self.bytes_received += size

    async def locate(
        self, headers: Sequence[FrameHeader], members: Sequence[Member], read: PeerReader | None = None
    ) -> list[list[KVSource]]:
        """Look up in Redis which of the services `members` hold each KV block in `headers`.

        Return one list of sources per block, for `gather_frames`. Each source's `distance` makes that
        function prefer services in this service's network zone, and then workers over store nodes. If Redis
        is unreachable, every list is empty. The sources call `read`, or by default this class's own.
        """
        zone, read = self._node.members.me.zone, read or partial(self.read, is_copy=False)
        sources = {
            member.id: KVSource(
                member.id,
                partial(read, member.address),
                # A worker's blocks are in memory, and a store node's may be on disk.
                distance=1 + 2 * (member.zone != zone) + (member.role == "kvstore"),
                on_use=partial(self.hits.update, [member.role]),
            )
            for member in members
        }
        holders = await self.lookup.holders([header.name for header in headers], members)
        return [[sources[member.id] for member in found] for found in holders]

    def read(self, address: str, headers: Sequence[FrameHeader], is_copy: bool = True) -> Frames:
        """Fetch whole frames from the peer at `address`, as `FetchClient.read` does, and count them."""
        return self.client.read(address, headers, FetchOptions(partial(self.count, address), is_copy))


def open_transport(settings: Settings, node: Node) -> Transport:
    """Return the transport that --kv-transport selects, for a service that has no KV cache on a device."""
    # Mooncake's Ascend build needs the calling thread's device, which only a KV cache's threads are given.
    if settings.kv_transport == "grpc" or settings.device == "npu":
        return Transport()
    return MooncakeTransport(MooncakeEngine(settings, node.address, "cpu"), node.channels)
