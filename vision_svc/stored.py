"""Embeddings in the store nodes, where they outlast a vision service and serve all the others."""

import asyncio
import contextlib

from daybreak_core.mesh.node import Node
from kvstore.eviction import Entry
from kvstore.fetch import Fetcher, gather
from kvstore.frame import Kind, Label
from kvstore.keys import embeddings_key
from kvstore.placement import Pool
from kvstore.servicer import Holder
from kvstore.transport import Transport
from vision_svc.cache import Embeddings, Key

# As a power of two. A byte of them costs far more to compute than a byte of KV.
WORTH = 4.0


class StoredEmbeddings(Holder):
    def __init__(self, node: Node, transport: Transport, fingerprint: bytes) -> None:
        super().__init__(transport, self._read_outgoing, is_in_memory=lambda label: True)
        self.fetcher = Fetcher(node, transport)
        self._node = node
        self._pool = Pool(node)
        self._fingerprint = fingerprint
        self._outgoing: dict[bytes, tuple[Embeddings, asyncio.Task[None]]] = {}

    @property
    def is_saving(self) -> bool:
        return bool(self._outgoing)

    async def load(self, key: Key) -> Embeddings | None:
        labels = [self._label(key)]
        sources = await self.fetcher.locate(labels, self._node.members.ready("kvstore"))
        async with contextlib.aclosing(gather(labels, sources)) as frames:
            async for _, payload in frames:
                return [bytes(payload)]
        return None

    def save(self, key: Key, embeddings: Embeddings) -> None:
        """Counts a use, in the background. Only an owner that lacks them fetches them."""
        name = self._label(key).name
        if name not in self._outgoing and self._pool.nodes():
            task = asyncio.create_task(self._pool.keep([Entry(name, sum(map(len, embeddings)), 0, WORTH)]))
            self._outgoing[name] = embeddings, task
            task.add_done_callback(lambda _: self._outgoing.pop(name))

    def _label(self, key: Key) -> Label:
        return Label(Kind.EMBEDDINGS, embeddings_key(self._fingerprint, *key))

    def _read_outgoing(self, label: Label, is_hit: bool) -> bytes | None:
        outgoing = self._outgoing.get(label.name)
        return b"".join(outgoing[0]) if outgoing else None
