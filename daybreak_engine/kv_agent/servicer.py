"""Serves the blocks and recurrent state in a KV cache to peers, from a worker or from one of its ranks.

A read pins nothing, because that would have to wait for the engine's step. It looks its entries up, copies
them, and looks them up again. Only those that have stayed in place are sent.
"""

from collections.abc import Sequence
from itertools import accumulate, takewhile

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_engine.kv_agent.agent import KVAgent
from daybreak_engine.kv_agent.calls import BATCH_BYTES, PINNED, Locator, Read
from daybreak_engine.kv_agent.group import AgentGroup
from kvstore.frame import FrameHeader, FrameKind
from kvstore.servicer import Batch, KVSourceServicer
from kvstore.tiers import Tiers
from kvstore.transport import Transport


class KVCacheServicer(KVSourceServicer):
    """Implements `Fetch` on the KV cache of `agent`, and then on the offload `tiers`, if there are any.

    `sizes` has the bytes of a full block and of a recurrent state, as `agent` reads them.
    """

    def __init__(
        self,
        transport: Transport,
        agent: KVAgent | AgentGroup,
        locate: Locator,
        sizes: dict[FrameKind, int],
        tiers: Tiers | None = None,
    ) -> None:
        if tiers and tiers.exist:
            super().__init__(transport, tiers.read, tiers.is_in_memory)
        else:
            super().__init__(transport, lambda header, is_hit: None, lambda header: True)
        self._agent, self._locate, self._sizes = agent, locate, sizes

    async def read_cached(self, headers: Sequence[FrameHeader]) -> list[memoryview]:
        """Return copies of the first frames of `headers`: one batch, or fewer at a miss in the KV cache."""
        starts = accumulate((self._sizes.get(header.kind, 0) for header in headers), initial=0)
        fitting = takewhile(lambda start: start < BATCH_BYTES, starts)
        names = [header.name for header, _ in zip(headers, fitting, strict=False)]
        found = await self._locate(names)
        while found:
            after = max(cached.after for cached in found)
            payloads = await self._agent.read(Read([cached.place for cached in found], after))
            if not payloads or all(cached.stamp == PINNED for cached in found):
                return payloads
            before, found = found, await self._locate(names[: len(found)])
            pairs = zip(before, found, strict=False)
            if intact := sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)):
                return payloads[:intact]
            # The first entry is gone, or its page was freed in favour of another with the same blocks.
        return []

    async def _next_batch(self, headers: Sequence[FrameHeader], request: pb.FetchRequest) -> Batch:
        if referral := await self._refer(headers, request):
            return referral
        if request.bytes_read:  # The caller only checks what it has read, and wants no bytes.
            return []
        return await self.read_cached(headers) or await super()._next_batch(headers, request)

    async def _refer(
        self, headers: Sequence[FrameHeader], request: pb.FetchRequest
    ) -> pb.FetchResponse | None:
        """Return a message that says where to get the first frames, or None to send their bytes."""
        agent = self._agent
        if isinstance(agent, AgentGroup):
            return None if request.relay else await self._redirect(agent, headers, request.known_shard_map)
        if not (request.memory_formats and agent.direct):
            return None
        self._count_sent(request.bytes_read, request)
        found = await self._locate([header.name for header in headers])
        if locations := agent.direct.offer(found, request.memory_formats):
            await agent.wait_for(max(cached.after for cached in found))
            return pb.FetchResponse(locations=locations)
        return None

    async def _redirect(
        self, ranks: AgentGroup, headers: Sequence[FrameHeader], known_shard_map: bytes
    ) -> pb.FetchResponse | None:
        if not (found := await self._locate([header.name for header in headers])):
            return None
        redirect = pb.Redirect(
            turns=[ranks.on_ranks(cached.place)[0] for cached in found],
            shard_map=ranks.shard_map.id,
            shards=() if known_shard_map == ranks.shard_map.id else ranks.shard_map.to_message(),
        )
        return pb.FetchResponse(redirect=redirect)
