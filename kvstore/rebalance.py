"""Moves KV blocks between store nodes (shared KV cache services) when such nodes join or leave."""

import asyncio
import logging

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from kvstore.placement import RendezvousHash, StorePool
from kvstore.tiers import Tiers

logger = logging.getLogger(__name__)

# The delay before rebalancing, so that nodes that start or restart together cause one move, or none.
SETTLE_SECONDS = 3.0
_BATCH = 256


class Rebalancer:
    """Copies this store node's KV blocks to the nodes that should hold them, after nodes join or leave.

    A target node fetches only the blocks that it lacks. A block that is no longer assigned to this node is
    deleted here once all its assigned nodes have it. A draining node deletes nothing, because it may restart
    with the same folder.
    """

    def __init__(self, node: Node, tiers: Tiers) -> None:
        self._node = node
        self._tiers = tiers
        self._pool = StorePool(node)
        self._balanced_for: list[Member] | None = None

    def is_balanced(self) -> bool:
        """Return whether rebalancing has finished for the current set of store nodes."""
        return self._balanced_for == self._owners()

    async def run(self) -> None:
        """Move KV blocks to their assigned store nodes each time a node joins or leaves, until cancelled."""
        while True:
            if self.is_balanced():
                await self._node.members.changed()
                continue
            self._balanced_for, owners = None, self._owners()
            if not self._node.draining:
                await asyncio.sleep(SETTLE_SECONDS)
            if await self._balance(owners):
                self._balanced_for = owners
            elif self._node.draining:
                await asyncio.sleep(SETTLE_SECONDS / 10)

    def _owners(self) -> list[Member]:
        return [node for node in self._pool.nodes() if node.id != self._node.id or not self._node.draining]

    async def _balance(self, owners: list[Member]) -> bool:
        """Offer each local KV block to the store nodes that it is assigned to among `owners`.

        A block that is not assigned to this node is deleted here once its assigned nodes have it, unless this
        node is draining. Return False if a copy failed or the set of nodes changed meanwhile.
        """
        me, placement = self._node.id, RendezvousHash(owners)
        if owners != self._owners():
            return False
        if all(owner.id == me for owner in owners):
            return True
        names = await self._names_by_value()
        complete, dropped = True, 0
        for start in range(0, len(names), _BATCH):
            if owners != self._owners():
                return False
            batch = [
                self._tiers.entry(name) for name in names[start : start + _BATCH] if self._tiers.has(name)
            ]
            shares = placement.shares(batch)
            keep = {entry.name for owner in shares if owner.id == me for entry in shares[owner]}
            others = [owner for owner in shares if owner.id != me]
            answers = await asyncio.gather(
                *(self._pool.send_keep(o, shares[o], is_copy=True) for o in others)
            )
            complete &= all(answer.complete for answer in answers)
            keep.update(*(answer.lacking for answer in answers))
            if owners == self._owners() and not self._node.draining:
                self._tiers.drop(gone := [entry.name for entry in batch if entry.name not in keep])
                dropped += len(gone)
        if complete and names:
            logger.info(
                "Balanced over %d nodes: %d of %d frames have left.", len(owners), dropped, len(names)
            )
        return complete

    async def _names_by_value(self) -> list[bytes]:
        """Return the names of this node's KV blocks, starting with those that would be evicted last.

        They are copied in this order, in case a drain runs out of time.
        """
        ranked = []
        for number, name in enumerate(self._tiers.names(), 1):
            if self._tiers.has(name):
                entry = self._tiers.entry(name)
                ranked.append((-entry.weight, entry.depth, name))
            if number % (16 * _BATCH) == 0:
                await asyncio.sleep(0)
        return [name for *_, name in sorted(ranked)]
