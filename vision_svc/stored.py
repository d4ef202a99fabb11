"""Caches image embeddings in the shared KV store, so that all vision services can reuse them.

They also survive a restart of the vision service that computed them.
"""

import asyncio
import contextlib

from daybreak_core.mesh.node import Node
from kvstore.eviction import Entry
from kvstore.fetch import Fetcher, gather_frames
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import embeddings_key
from kvstore.placement import StorePool
from kvstore.servicer import KVSourceServicer
from kvstore.transport import Transport
from vision_svc.cache import Embeddings, Key

# The eviction weight of one use, as a base-2 logarithm. A byte of embeddings costs far more to compute than a
# byte of KV.
USE_WEIGHT = 4.0


class StoredEmbeddings(KVSourceServicer):
    """Loads image embeddings from the shared KV store, and saves them to it.

    Store nodes pull the data that they save, so this class also serves their `Fetch` calls.
    """

    def __init__(self, node: Node, transport: Transport, fingerprint: bytes) -> None:
        super().__init__(transport, self._read_outgoing, is_in_memory=lambda header: True)
        self.fetcher = Fetcher(node, transport)
        self._node = node
        self._pool = StorePool(node)
        self._fingerprint = fingerprint
        self._outgoing: dict[bytes, tuple[Embeddings, asyncio.Task[None]]] = {}

    @property
    def is_saving(self) -> bool:
        return bool(self._outgoing)

    async def load(self, key: Key) -> Embeddings | None:
        """Return an image's embeddings from the shared KV store, or None on a miss."""
        headers = [self._header(key)]
        sources = await self.fetcher.locate(headers, self._node.members.ready("kvstore"))
        async with contextlib.aclosing(gather_frames(headers, sources)) as frames:
            async for _, payload in frames:
                return [bytes(payload)]
        return None

    def save(self, key: Key, embeddings: Embeddings) -> None:
        """Save an image's embeddings to the shared KV store, in the background.

        A store node that already has the embeddings only counts a use, which delays their eviction. This does
        nothing if the zone has no store node, or if the same image is already being saved.
        """
        name = self._header(key).name
        if name not in self._outgoing and self._pool.nodes():
            task = asyncio.create_task(
                self._pool.keep([Entry(name, sum(map(len, embeddings)), 0, USE_WEIGHT)])
            )
            self._outgoing[name] = embeddings, task
            task.add_done_callback(lambda _: self._outgoing.pop(name))

    def _header(self, key: Key) -> FrameHeader:
        return FrameHeader(FrameKind.EMBEDDINGS, embeddings_key(self._fingerprint, *key))

    def _read_outgoing(self, header: FrameHeader, is_hit: bool) -> bytes | None:
        outgoing = self._outgoing.get(header.name)
        return b"".join(outgoing[0]) if outgoing else None
