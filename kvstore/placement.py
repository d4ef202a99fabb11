"""Which store nodes keep an entry, and asking them to. Each zone's nodes form a pool of their own.

Only writers need the placement. Readers ask the index, so they find an entry wherever it is.
"""

import asyncio
import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Sequence

import grpc
from xxhash import xxh3_64_intdigest

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from kvstore.eviction import Entry

logger = logging.getLogger(__name__)

# More than this are hashed off the event loop.
_INLINE_ENTRIES = 512
# A node that answers pings may still be stuck. One that is slower than this is passed over for a while.
KEEP_SECONDS, KEEP_BYTES_A_SECOND = 30.0, 5e6
PASS_OVER_SECONDS = 30.0


class Placement:
    """Rendezvous hashing: a node that comes or goes changes only the entries that it owns."""

    def __init__(self, nodes: Sequence[Member]) -> None:
        self._seeds = [(node, xxh3_64_intdigest(node.placement.encode())) for node in nodes]
        self._replicas = max((node.replicas for node in nodes), default=0)

    def owners(self, name: bytes) -> list[Member]:
        best = heapq.nlargest(self._replicas, self._seeds, key=lambda pair: xxh3_64_intdigest(name, pair[1]))
        return [node for node, _ in best]

    def shares(self, entries: Sequence[Entry]) -> dict[Member, list[Entry]]:
        shares = defaultdict(list)
        for entry in entries:
            for owner in self.owners(entry.name):
                shares[owner].append(entry)
        return shares


class Pool:
    """The store nodes of this service's zone. They fetch from it what they are asked to keep."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unreachable: set[str] = set()
        self._slow_until: dict[str, float] = {}

    def nodes(self) -> list[Member]:
        members = self._node.members
        return [member for member in members.ready("kvstore") if member.zone == members.me.zone]

    async def keep(self, entries: Sequence[Entry]) -> None:
        """Tell their owners of a use."""
        share_out = Placement(self.nodes()).shares
        is_long = len(entries) > _INLINE_ENTRIES
        shares = await asyncio.to_thread(share_out, entries) if is_long else share_out(entries)
        await asyncio.gather(*(self.offer(owner, share) for owner, share in shares.items()))

    async def offer(
        self, owner: Member, entries: Sequence[Entry], *, is_copy: bool = False
    ) -> pb.KeepResponse:
        now, refusal = time.monotonic(), pb.KeepResponse(lacking=[entry.name for entry in entries])
        self._slow_until = {node: until for node, until in self._slow_until.items() if until > now}
        if owner.id in self._slow_until:
            return refusal
        seconds = KEEP_SECONDS + sum(entry.size for entry in entries) / KEEP_BYTES_A_SECOND
        request = pb.KeepRequest(source=self._node.address, is_copy=is_copy)
        for entry in entries:
            request.entries.add(name=entry.name, size=entry.size, depth=entry.depth, worth=entry.worth)
        try:
            response: pb.KeepResponse = await KvStoreStub(self._node.channels.get(owner.address)).Keep(
                request, timeout=seconds
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._slow_until[owner.id] = time.monotonic() + PASS_OVER_SECONDS
            if owner.id not in self._unreachable:
                logger.warning("%s takes no blocks: %s. Its share goes unsaved.", owner.id, error.details())
            self._unreachable = {node.id for node in self.nodes()} & self._unreachable | {owner.id}
            return refusal
        self._unreachable.discard(owner.id)
        return response
