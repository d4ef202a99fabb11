"""Which store nodes keep an entry, and asking them to. Each zone's nodes form a pool of their own.

Only writers need the placement. Readers ask the index, so they find an entry wherever it is.
"""

import asyncio
import heapq
import logging
from collections import defaultdict
from collections.abc import Sequence

import grpc
from xxhash import xxh3_64_intdigest

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from kvstore.ledger import Entry
from mesh.membership import Member
from mesh.node import Node

logger = logging.getLogger(__name__)

# More than this are hashed off the event loop.
_INLINE_ENTRIES = 512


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

    def nodes(self) -> list[Member]:
        members = self._node.members
        return [member for member in members.ready("kvstore") if member.zone == members.me.zone]

    async def keep(self, entries: Sequence[Entry]) -> None:
        """Tell their owners of a use."""
        share_out = Placement(self.nodes()).shares
        is_long = len(entries) > _INLINE_ENTRIES
        shares = await asyncio.to_thread(share_out, entries) if is_long else share_out(entries)
        await asyncio.gather(*(self.offer(owner, share) for owner, share in shares.items()))

    async def offer(self, owner: Member, entries: Sequence[Entry], *, is_copy: bool = False) -> bool:
        """Whether it now has all of them that it finds worth their room."""
        request = pb.KeepRequest(source=self._node.address, is_copy=is_copy)
        for entry in entries:
            request.entries.add(name=entry.name, size=entry.size, depth=entry.depth, worth=entry.worth)
        try:
            response = await KvStoreStub(self._node.channels.get(owner.address)).Keep(request)
        except grpc.aio.AioRpcError as error:
            if owner.id not in self._unreachable:
                logger.warning("%s takes no blocks: %s. Its share goes unsaved.", owner.id, error.details())
            self._unreachable = {node.id for node in self.nodes()} & self._unreachable | {owner.id}
            return False
        self._unreachable.discard(owner.id)
        return bool(response.complete)
