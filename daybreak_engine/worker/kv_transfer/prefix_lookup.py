"""Finds a request's longest prefix that is cached outside this worker's KV cache, and fetches its KV.

The prefix may be in the worker's own offload tiers (host memory and disk), in other workers, or in the KV
store services. A remote hit costs three round trips, whatever the prompt's length:

1. One Redis script finds how long a prefix each compatible worker has, and how long a prefix the KV stores
   have between them.
2. If any of those prefixes is longer than this worker's, one Redis pipeline asks which blocks the KV stores
   and the two workers with the longest prefixes have.
3. A `Fetch` goes to each source that is needed, all at once.

While a request waits for pages, a worker without ranks reads its blocks ahead into host memory. Once it has
pages, steps 2 and 3 are repeated for the blocks that are still missing.
"""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.kv_cache_manager import PrefixMatch
from daybreak_engine.scheduler.request import Request, RequestStatus
from daybreak_engine.worker.kv_transfer.page_loader import PageLoader
from daybreak_engine.worker.kv_transfer.peers import FingerprintCheck, block_header, state_checkpoint_header
from kvstore.client import Frames
from kvstore.fetch import Fetcher, KVSource, Reader, gather_frames
from kvstore.frame import FrameHeader, FrameKind, Payload
from kvstore.tiers import Tiers

# The most bytes read ahead for all the requests that are waiting for pages.
READ_AHEAD_BYTES = 256 << 20
# Most requests get their pages sooner than this, and so need no second fetch.
READ_AHEAD_AFTER_SECONDS = 0.02
_PEERS_ASKED = 2


@dataclass(frozen=True)
class ExternalPrefix:
    """Describes a prompt prefix whose KV can be fetched: its length in blocks, and the services to ask."""

    blocks: int
    members: Sequence[Member] = ()  # Candidate services. The Redis index says which has which block.
    address: str = ""  # The address of a worker that is known to have the whole prefix, if any.
    # The frames that were read ahead while the request waited for pages.
    early: dict[FrameHeader, Payload] = field(default_factory=dict)


class PrefixFetcher:
    """Finds and fetches the KV of cached prefixes from host memory, disk, other workers and the KV stores."""

    def __init__(
        self,
        node: Node,
        engine: EngineCore,
        tiers: Tiers,
        fetcher: Fetcher,
        fingerprint_check: FingerprintCheck,
        reads_ahead: bool,
    ) -> None:
        self.page_hits = 0
        self._node = node
        self._engine, self._kv_cache, self._runner = engine, engine.kv_cache_manager, engine.runner
        self._tiers = tiers
        self._fetcher = fetcher
        self._fingerprint_check = fingerprint_check
        self._room_ahead = READ_AHEAD_BYTES if reads_ahead else 0
        self._loads = Counter[bytes]()  # The loads in progress, counted by the key of their last block.

    async def find(self, request: Request, avoid: Collection[str], max_blocks: int) -> ExternalPrefix | None:
        """Find the longest prefix of the request, up to `max_blocks`, whose KV can be fetched from somewhere.

        Return None if this worker's KV cache already has as long a prefix as any source. The exception is a
        request that will probably have to queue: its cached blocks may be evicted meanwhile, so the prefix is
        returned if an offloaded copy may exist. Services whose address is in `avoid` are not considered.
        Unless the request is already loading KV, the length of its hit in the KV cache is added to
        `page_hits`.
        """
        ready, me = self._node.members.ready, self._node.members.me
        stores = [member for member in ready("kvstore") if member.address not in avoid]
        peers = [
            member
            for member in ready("prefill") + ready("decode")
            if member.id != self._node.id
            and member.address not in avoid
            and member.serves(me.model, me.revision)
            and self._fingerprint_check.allows(bytes.fromhex(member.fingerprint), member.id)
        ]
        random.shuffle(peers)  # Spreads the load among peers with equally long prefixes.
        match = self._kv_cache.match(request)
        pooled = match.blocks
        if request.status is not RequestStatus.LOADING_KV:
            self.page_hits += pooled
        here = self._held_here(request, pooled, max_blocks)
        held = await self._fetcher.lookup.prefixes(
            request.key_chain.keys[here:max_blocks],
            peers + stores,
            with_state_checkpoint=self._runner.num_slots > 0,
        )
        # While the request queues, the KV cache may evict its hit. A lower tier would still have it.
        may_be_evicted = pooled and (stores or self._tiers.exist) and self._would_wait(request, match)
        if here + held.longest == pooled and not may_be_evicted:
            return None
        best = sorted((peer for peer in peers if peer.id in held.workers), key=lambda m: -held.workers[m.id])
        return ExternalPrefix(here + held.longest, best[:_PEERS_ASKED] + stores)

    def frames(self, loader: PageLoader, prefix: ExternalPrefix) -> Frames:
        """Have `loader` write the KV blocks of `prefix` that its request lacks, and yield each one.

        The blocks come in order, followed by the state checkpoint if a recurrent model needs it. The stream
        ends at the first item that no source has.
        """
        return self._gather(self._headers(loader.request, loader.blocks, prefix), prefix, loader)

    @contextlib.contextmanager
    def reading_ahead(self, request: Request, prefix: ExternalPrefix) -> Iterator[asyncio.Task[None]]:
        """Start fetching the KV blocks of `prefix` into host memory while the request waits for pages.

        The blocks are kept in `prefix.early`. Reading starts after a short delay, takes at most
        READ_AHEAD_BYTES over all requests, and is skipped if another request is already loading the same
        prefix. Wrap the whole load in this context, and cancel the task that it yields once the request has
        its pages. On exit, the buffered blocks are dropped.
        """
        last_key, taken = request.key_chain.keys[prefix.blocks - 1], 0
        # Only the first load of a prefix reads ahead. Later ones, such as other choices, will share its
        # pages.
        is_first = not self._loads[last_key]

        async def read() -> None:
            nonlocal taken
            await asyncio.sleep(READ_AHEAD_AFTER_SECONDS)
            headers = []
            for header in self._headers(request, self._kv_cache.match(request).known_blocks, prefix):
                if (size := header.size or 0) > self._room_ahead or not is_first:
                    break
                self._room_ahead -= size
                taken += size
                headers.append(header)
            async with contextlib.aclosing(self._gather(headers, prefix)) as frames:
                async for header, payload in frames:
                    prefix.early[header] = payload

        self._loads[last_key] += 1
        task = asyncio.create_task(read())
        try:
            yield task
        finally:
            task.cancel()
            prefix.early.clear()
            self._room_ahead += taken
            self._loads -= Counter([last_key])

    def _would_wait(self, request: Request, match: PrefixMatch) -> bool:
        """Return whether the scheduler is likely to queue the request instead of admitting it at once."""
        scheduler = self._engine.scheduler
        return (
            bool(scheduler.waiting)
            or len(scheduler.running) + len(scheduler.loading) >= self._node.members.me.max_num_seqs
            or self._kv_cache.num_pages_needed(request, match) > self._kv_cache.pages.available
        )

    def _held_here(self, request: Request, pooled: int, max_blocks: int) -> int:
        """Return the length in blocks of the request's longest prefix that this worker has locally.

        The blocks may be in the KV cache, or offloaded to host memory or disk. `pooled` is the length of the
        hit in the KV cache alone. In a recurrent model, the prefix must end at a state checkpoint.
        """
        keys, blocks = request.key_chain.keys, pooled

        def has(kind: FrameKind, key: bytes) -> bool:
            return self._tiers.has(kind.of(key)) or self._kv_cache.has(kind, key)

        while self._tiers.exist and blocks < max_blocks and has(FrameKind.BLOCK, keys[blocks]):
            blocks += 1
        while (
            self._runner.num_slots
            and blocks > pooled
            and not has(FrameKind.STATE_CHECKPOINT, keys[blocks - 1])
        ):
            blocks -= 1
        return blocks

    def _headers(self, request: Request, start: int, prefix: ExternalPrefix) -> list[FrameHeader]:
        """Return the headers of what to fetch: the KV blocks of `prefix`, from block number `start` on.

        In a recurrent model, the header of the state checkpoint at the prefix's end follows, unless that
        checkpoint is already cached.
        """
        keys = request.key_chain.keys
        headers = [block_header(self._runner, key) for key in keys[start : prefix.blocks]]
        if self._runner.num_slots and not self._kv_cache.has(
            FrameKind.STATE_CHECKPOINT, keys[prefix.blocks - 1]
        ):
            headers.append(state_checkpoint_header(self._runner, keys[prefix.blocks - 1]))
        return headers

    async def _gather(
        self, headers: list[FrameHeader], prefix: ExternalPrefix, loader: PageLoader | None = None
    ) -> Frames:
        """Fetch the KV blocks and checkpoints that `headers` name, each from its nearest source, in order.

        The read-ahead buffer is nearest, then this worker's offloaded copies, then other workers and KV
        stores. The frames go to the pages of `loader`, or without one to the caller.
        """

        async def read_early(headers: Sequence[FrameHeader]) -> Frames:
            for header in headers:
                yield header, prefix.early[header]

        def local(read: Reader) -> Reader:
            return partial(loader.copy_from, read) if loader else read

        read_peer = loader.fetch if loader else self._fetcher.read
        early = KVSource("memory", local(read_early), distance=-1)
        own = KVSource("this worker's tiers", local(self._tiers.stream))
        named = KVSource(prefix.address, partial(read_peer, prefix.address), distance=1)
        sources = await self._fetcher.locate(headers, prefix.members, partial(read_peer, is_copy=False))
        for header, found in zip(headers, sources, strict=True):
            has_it = {early: header in prefix.early, own: self._tiers.has(header.name), named: prefix.address}
            found += [source for source in has_it if has_it[source]]
        async with contextlib.aclosing(gather_frames(headers, sources)) as frames:
            async for frame in frames:
                yield frame
