"""Chooses which store nodes (shared KV cache services) should hold each KV block, and saves it to them.

The nodes chosen for a block are its owners. Each network zone's nodes form a separate pool.

To save a prefix, a service sends each owner one `Keep` call with the names of the blocks assigned to that
owner. The owner then fetches the blocks that it lacks and has room for. Rebalancing is the same call between
nodes.

Only writers need the placement. Readers ask the Redis index, so they find a block wherever it is.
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

# Longer lists of entries are hashed off the event loop.
_INLINE_ENTRIES = 512
# A node that answers pings may still be stuck. A `Keep` call gets this long, plus time for its bytes at this
# rate. A node that exceeds that is excluded for EXCLUSION_SECONDS.
KEEP_SECONDS, KEEP_BYTES_PER_SECOND = 30.0, 5e6
EXCLUSION_SECONDS = 30.0


class RendezvousHash:
    """Assigns each KV block to the KV store nodes that should hold it, by rendezvous hashing.

    When a node joins or leaves, only the blocks that are assigned to that node move. Each block gets as many
    nodes as the largest --kv-replicas among `nodes`, or all of them if there are fewer.
    """

    def __init__(self, nodes: Sequence[Member]) -> None:
        self._seeds = [(node, xxh3_64_intdigest(node.placement.encode())) for node in nodes]
        self._replicas = max((node.replicas for node in nodes), default=0)

    def owners(self, name: bytes) -> list[Member]:
        """Return the KV store nodes that should each hold a replica of the block `name`."""
        best = heapq.nlargest(self._replicas, self._seeds, key=lambda pair: xxh3_64_intdigest(name, pair[1]))
        return [node for node, _ in best]

    def shares(self, entries: Sequence[Entry]) -> dict[Member, list[Entry]]:
        """Return, for each KV store node, the blocks in `entries` that it should hold, in their order."""
        shares = defaultdict(list)
        for entry in entries:
            for owner in self.owners(entry.name):
                shares[owner].append(entry)
        return shares


class StorePool:
    """Saves KV blocks to the shared KV store nodes in this service's network zone.

    It sends only the blocks' names. Each node then fetches the blocks that it lacks from this service.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._unreachable: set[str] = set()
        self._slow_until: dict[str, float] = {}

    def nodes(self) -> list[Member]:
        """Return the KV store services that are ready and in this service's network zone."""
        members = self._node.members
        return [member for member in members.ready("kvstore") if member.zone == members.me.zone]

    async def keep(self, entries: Sequence[Entry]) -> None:
        """Save the KV blocks `entries` to the store nodes that they are assigned to.

        Each node counts a use of its blocks for eviction, and fetches from this service those that it lacks
        and that its eviction policy admits. The call returns when the nodes have finished. If a node fails,
        or there is none, the blocks go unsaved and no error is raised.
        """
        share_out = RendezvousHash(self.nodes()).shares
        is_long = len(entries) > _INLINE_ENTRIES
        shares = await asyncio.to_thread(share_out, entries) if is_long else share_out(entries)
        await asyncio.gather(*(self.send_keep(owner, share) for owner, share in shares.items()))

    async def send_keep(
        self, owner: Member, entries: Sequence[Entry], *, is_copy: bool = False
    ) -> pb.KeepResponse:
        """Ask the store node `owner` to cache the KV blocks `entries`, fetching them from this service.

        If the call fails, or is skipped because the node timed out recently, the response lists every block
        as lacking. `is_copy` marks a move between store nodes, which does not count as a use of the blocks. A
        node that answers fills in `lacking` only for such a move.
        """
        now, rejection = time.monotonic(), pb.KeepResponse(lacking=[entry.name for entry in entries])
        self._slow_until = {node: until for node, until in self._slow_until.items() if until > now}
        if owner.id in self._slow_until:
            return rejection
        seconds = KEEP_SECONDS + sum(entry.size for entry in entries) / KEEP_BYTES_PER_SECOND
        request = pb.KeepRequest(source=self._node.address, is_copy=is_copy)
        for entry in entries:
            request.entries.add(name=entry.name, size=entry.size, depth=entry.depth, weight=entry.weight)
        try:
            response: pb.KeepResponse = await KvStoreStub(self._node.channels.get(owner.address)).Keep(
                request, timeout=seconds
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._slow_until[owner.id] = time.monotonic() + EXCLUSION_SECONDS
            if owner.id not in self._unreachable:
                logger.warning("%s takes no blocks: %s. Its share goes unsaved.", owner.id, error.details())
            self._unreachable = {node.id for node in self.nodes()} & self._unreachable | {owner.id}
            return rejection
        self._unreachable.discard(owner.id)
        return response
