"""Finds the longest prefix of a sequence beyond the worker's pools, and brings its frames."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Collection, Iterator
from collections.abc import Sequence as Values
from dataclasses import dataclass, field
from functools import partial

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_engine.engine import Engine
from daybreak_engine.scheduler.kv_cache_manager import Match
from daybreak_engine.scheduler.request import Sequence, Stage
from daybreak_engine.worker.kv_transfer.peers import Compatibility, block_label, snapshot_label
from kvstore.fetch import Fetcher, Frames, Source, gather
from kvstore.frame import Kind, Label, Payload
from kvstore.tiers import Tiers

# For all the sequences that wait for pages together.
READ_AHEAD_BYTES = 256 << 20
# Most sequences have their pages sooner, and need no second call.
READ_AHEAD_AFTER_SECONDS = 0.02
_PEERS_ASKED = 2


@dataclass(frozen=True)
class Prefix:
    blocks: int
    members: Values[Member] = ()  # The index says which of them has which frame.
    address: str = ""  # A worker that is known to have it all.
    early: dict[Label, Payload] = field(default_factory=dict)  # What came while the sequence waited.


class Prefixes:
    def __init__(
        self, node: Node, engine: Engine, tiers: Tiers, fetcher: Fetcher, compatibility: Compatibility
    ) -> None:
        self.page_hits = 0
        self._node = node
        self._engine, self._cache, self._runner = engine, engine.cache, engine.runner
        self._tiers = tiers
        self._fetcher = fetcher
        self._compatibility = compatibility
        self._room_ahead = READ_AHEAD_BYTES
        self._loads = Counter[bytes]()  # By the key of their last block.

    async def find(self, sequence: Sequence, avoid: Collection[str], most: int) -> Prefix | None:
        """Of at most so many blocks. None if the pools have as much as anyone."""
        ready, me = self._node.members.ready, self._node.members.me
        stores = [member for member in ready("kvstore") if member.address not in avoid]
        peers = [
            member
            for member in ready("prefill") + ready("decode")
            if member.id != self._node.id
            and member.address not in avoid
            and member.serves(me.model, me.revision)
            and self._compatibility.allows(bytes.fromhex(member.fingerprint), member.id)
        ]
        random.shuffle(peers)  # Spreads the load among equal holders.
        match = self._cache.match(sequence)
        pooled = match.blocks
        if sequence.stage is not Stage.LOADING:
            self.page_hits += pooled
        here = self._held_here(sequence, pooled, most)
        held = await self._fetcher.lookup.prefixes(
            sequence.chain.keys[here:most],
            peers + stores,
            with_snapshot=self._runner.num_slots > 0,
        )
        # Behind a queue, the pools may lose their part before its turn. A lower tier would still have it.
        may_be_evicted = pooled and (stores or self._tiers.exist) and self._would_wait(sequence, match)
        if here + held.longest == pooled and not may_be_evicted:
            return None
        best = sorted((peer for peer in peers if peer.id in held.workers), key=lambda m: -held.workers[m.id])
        return Prefix(here + held.longest, best[:_PEERS_ASKED] + stores)

    def frames(self, sequence: Sequence, prefix: Prefix) -> Frames:
        """What a sequence that has its pages still lacks, as far as it can be had."""
        return self._gather(self._labels(sequence, sequence.blocks, prefix), prefix)

    @contextlib.contextmanager
    def reading_ahead(self, sequence: Sequence, prefix: Prefix) -> Iterator[asyncio.Task[None]]:
        """Around a load. The task fills `prefix.early`, and is to be cancelled once the pages are there."""
        last_key, taken = sequence.chain.keys[prefix.blocks - 1], 0
        is_first = not self._loads[last_key]  # Others, such as a request's further choices, share its pages.

        async def read() -> None:
            nonlocal taken
            await asyncio.sleep(READ_AHEAD_AFTER_SECONDS)
            labels = []
            for label in self._labels(sequence, self._cache.match(sequence).known_blocks, prefix):
                if (size := label.size or 0) > self._room_ahead or not is_first:
                    break
                self._room_ahead -= size
                taken += size
                labels.append(label)
            async with contextlib.aclosing(self._gather(labels, prefix)) as frames:
                async for label, payload in frames:
                    prefix.early[label] = payload

        self._loads[last_key] += 1
        task = asyncio.create_task(read())
        try:
            yield task
        finally:
            task.cancel()
            prefix.early.clear()
            self._room_ahead += taken
            self._loads -= Counter([last_key])

    def _would_wait(self, sequence: Sequence, match: Match) -> bool:
        scheduler = self._engine.scheduler
        return (
            bool(scheduler.waiting)
            or len(scheduler.running) + len(scheduler.loading) >= self._node.members.me.max_num_seqs
            or self._cache.pages_needed(sequence, match) > self._cache.pages.available
        )

    def _held_here(self, sequence: Sequence, pooled: int, most: int) -> int:
        """How far the pools and the worker's own tiers go together."""
        keys, blocks = sequence.chain.keys, pooled

        def has(kind: Kind, key: bytes) -> bool:
            return self._tiers.has(kind.of(key)) or self._cache.has(kind, key)

        while self._tiers.exist and blocks < most and has(Kind.BLOCK, keys[blocks]):
            blocks += 1
        while self._runner.num_slots and blocks > pooled and not has(Kind.SNAPSHOT, keys[blocks - 1]):
            blocks -= 1
        return blocks

    def _labels(self, sequence: Sequence, start: int, prefix: Prefix) -> list[Label]:
        keys = sequence.chain.keys
        labels = [block_label(self._runner, key) for key in keys[start : prefix.blocks]]
        if self._runner.num_slots and not self._cache.has(Kind.SNAPSHOT, keys[prefix.blocks - 1]):
            labels.append(snapshot_label(self._runner, keys[prefix.blocks - 1]))
        return labels

    async def _gather(self, labels: list[Label], prefix: Prefix) -> Frames:
        async def read_early(labels: Values[Label]) -> Frames:
            for label in labels:
                yield label, prefix.early[label]

        early, own = (
            Source("memory", read_early, distance=-1),
            Source("this worker's tiers", self._tiers.stream),
        )
        named = Source(prefix.address, partial(self._fetcher.read, prefix.address), distance=1)
        sources = await self._fetcher.locate(labels, prefix.members)
        for label, found in zip(labels, sources, strict=True):
            has_it = {early: label in prefix.early, own: self._tiers.has(label.name), named: prefix.address}
            found += [source for source in has_it if has_it[source]]
        async with contextlib.aclosing(gather(labels, sources)) as frames:
            async for frame in frames:
                yield frame
