"""The sending end: gives cached blocks and offered sequences to peers.

It reads beside the engine's thread, so a transfer never waits for a step.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import RequestError
from daybreak_core.mesh.rpc import abort
from daybreak_core.telemetry.metrics import no_durations, observe
from daybreak_engine.engine import Engine
from daybreak_engine.scheduler.request import Stage
from daybreak_engine.worker.engine_loop import Job
from daybreak_engine.worker.kv_transfer.peers import (
    MISMATCH,
    PREEMPTED,
    Compatibility,
    block_label,
    tail_labels,
)
from kvstore import wire
from kvstore.frame import Frame, Label
from kvstore.servicer import Context, Holder, Lease, until_gone
from kvstore.tiers import Tiers
from kvstore.transport import Transport

LEASE_SECONDS = 60.0
# The two calls of a hand-over start together, and may arrive this far apart.
ARRIVAL_SECONDS = 5.0


class Offer:
    """A sequence that another worker is expected to take over."""

    def __init__(self, job: Job) -> None:
        self.lease = Lease(LEASE_SECONDS)
        self.job = job
        self.gained = SequenceUpdate()  # All its updates so far, as one.
        self.updated_at = 0.0
        self.withdrawn = False

    @property
    def drawn(self) -> bool:
        return bool(self.gained.token_ids or self.gained.finish_reason)

    def record(self, update: SequenceUpdate) -> None:
        scores_offset = self.gained.prompt_logprobs_offset or update.prompt_logprobs_offset
        self.gained.MergeFrom(update)
        self.gained.prompt_logprobs_offset = scores_offset
        self.updated_at = time.monotonic()
        if self.drawn:
            self.lease.renew()
        self.job.notify()


class Store(Holder):
    def __init__(
        self,
        engine: Engine,
        tiers: Tiers,
        transport: Transport,
        compatibility: Compatibility,
        pools_are_memory: bool,
    ) -> None:
        super().__init__(transport, self._read_any_tier, self._has_in_memory)
        # From when the token is drawn and the taker has pages, until all is sent. The rest overlaps work.
        self.hand_over_wait = no_durations()
        self._pools_are_memory = pools_are_memory
        self._tiers = tiers
        self._cache = engine.cache
        self._runner = engine.runner
        self._compatibility = compatibility
        self._offers: dict[str, Offer] = {}
        self._arrival = asyncio.Event()

    @contextlib.contextmanager
    def offer(self, name: str, job: Job) -> Iterator[Offer]:
        if name in self._offers:
            raise RequestError(f"The hand-over id {name!r} is in use. Give each attempt its own.")
        self._offers[name] = offer = Offer(job)
        self._arrival.set()
        self._arrival = asyncio.Event()
        try:
            yield offer
        finally:
            offer.lease.end()
            offer.withdrawn = True
            job.notify()
            # A peer that comes late learns what became of it, instead of waiting for it to arrive.
            asyncio.get_running_loop().call_later(ARRIVAL_SECONDS, self._offers.pop, name)

    async def AwaitOffer(self, request: pb.AwaitOfferRequest, context: Context) -> pb.AwaitOfferResponse:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ARRIVAL_SECONDS):
                while request.id not in self._offers:
                    await self._arrival.wait()
        offer = await self._find(request, context)
        sequence = offer.job.sequence
        await offer.job.until(lambda: sequence.stage is Stage.RUNNING or offer.drawn or offer.withdrawn)
        await self._check_live(offer, context)
        return pb.AwaitOfferResponse()

    async def Pull(self, request: pb.PullRequest, context: Context) -> None:
        offer = await self._find(request, context)
        preempted = False
        try:
            preempted = not await self._hand_over(offer, request, context)
        finally:
            if not preempted:
                offer.lease.end()
        if preempted:  # The caller's pages may be the ones that the preemptor will need.
            await abort(context, PREEMPTED, "the sequence waits again")

    async def _hand_over(self, offer: Offer, request: pb.PullRequest, context: Context) -> bool:
        """False if the sequence was preempted on the way."""
        sequence, sent, start = offer.job.sequence, max(request.known_blocks, 0), time.monotonic()

        def renew() -> None:
            if offer.drawn:
                offer.lease.renew()

        def has_news() -> bool:
            return sequence.blocks > sent or sequence.stage is Stage.WAITING or offer.drawn or offer.withdrawn

        while True:
            await offer.job.until(has_news)
            if offer.gained.finish_reason:
                break
            await self._check_live(offer, context)
            if sequence.stage is Stage.WAITING:
                return False
            is_last = offer.drawn
            labels = [block_label(self._runner, key) for key in sequence.chain.keys[sent : sequence.blocks]]
            sent += len(labels)
            # If a block is gone, the next frame is not the one that the caller expects.
            frames = self._cached(labels, offer if is_last else None)
            await self._send(frames, self._pools_are_memory, request.transport, context, renew)
            if is_last:
                break
        await context.write(wire.encode(pb.PullResponse(update=offer.gained)))
        observe(self.hand_over_wait, time.monotonic() - max(start, offer.updated_at))
        return True

    def _has_in_memory(self, label: Label) -> bool:
        return (
            self._pools_are_memory
            if self._cache.has(label.kind, label.key)
            else self._tiers.is_in_memory(label)
        )

    def _read_any_tier(self, label: Label, is_hit: bool) -> bytes | None:
        payload = self._cache.read(label.kind, label.key)
        return self._tiers.read(label, is_hit) if payload is None else payload

    def _cached(self, labels: Iterable[Label], tail_of: Offer | None) -> Iterator[Frame]:
        yield from until_gone(labels, self._read_any_tier, is_hit=False)
        if tail_of and (tail := self._cache.read_tail(tail_of.job.sequence)):
            partial_block, slot = tail_labels(
                self._runner, tail_of.job.sequence, tail_of.gained.computed_tokens
            )
            yield partial_block, bytes(tail.partial_block)
            yield slot, bytes(tail.slot)

    async def _find(self, request: pb.AwaitOfferRequest | pb.PullRequest, context: Context) -> Offer:
        offer = self._offers.get(request.id)
        if not self._compatibility.allows(request.fingerprint, context.peer()):
            if offer:
                offer.lease.end()
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, MISMATCH)
        if offer is None:
            await abort(context, grpc.StatusCode.NOT_FOUND, "the sequence never came, or its lease has ended")
        return offer

    @staticmethod
    async def _check_live(offer: Offer, context: Context) -> None:
        if offer.withdrawn and not offer.gained.finish_reason:
            await abort(
                context, grpc.StatusCode.NOT_FOUND, "the sequence was dropped, or its lease has ended"
            )
