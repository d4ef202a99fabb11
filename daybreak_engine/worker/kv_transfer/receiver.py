"""The receiving end: starts a sequence from as much state as the tiers and other services can give it.

Nothing here fails a request. Whatever does not arrive intact is computed.
"""

import contextlib
import logging
import time
from functools import partial

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.mesh.node import Node
from daybreak_core.telemetry.metrics import no_durations, observe
from daybreak_core.telemetry.tracing import mark_failed
from daybreak_engine.scheduler.request import Sequence, Stage, Tail
from daybreak_engine.worker.engine_loop import Driver, Job
from daybreak_engine.worker.kv_transfer.peers import PREEMPTED, block_label, tail_labels
from daybreak_engine.worker.kv_transfer.prefix_lookup import Prefix, Prefixes
from kvstore import wire
from kvstore.fetch import FAULTS, Fetcher, describe
from kvstore.frame import FrameError, Kind, Label, Payload
from kvstore.wire import Unpacker

logger = logging.getLogger(__name__)

# How much may wait for the engine's thread before the stream is left unread.
WINDOW_BYTES = 64 << 20


class Loader:
    def __init__(self, node: Node, driver: Driver, fetcher: Fetcher, prefixes: Prefixes) -> None:
        self.prefix_wait = no_durations()
        self._node = node
        self._driver = driver
        self._engine = driver.engine
        self._runner = driver.engine.runner
        self._fetcher = fetcher
        self._prefixes = prefixes
        self._unflushed = 0

    async def start(self, job: Job, source: str) -> SequenceUpdate | None:
        """Add the sequence to the engine. After a hand-over, return what it gained at `source`."""
        sequence, name, avoid = job.sequence, job.message.id, list(job.message.avoid)
        while source and await self._await_offer(name, source):
            sequence.cached_tokens = 0  # What a broken hand-over leaves in the cache is no prefix hit.
            await self._reserve(job)
            with self._node.tracing.span("transfer", {"daybreak.source": source}) as span:
                span.set_attribute("daybreak.blocks", len(sequence.chain.keys) - sequence.blocks)
                if gained := await self._pull(sequence, name, source):
                    return gained
                mark_failed(span, "incomplete")
            if sequence.stage is Stage.LOADING:
                break
        if source and self._is_away(source):
            avoid.append(source)  # Asking it again would cost another wait.
        if prefix := await self._prefixes.find(sequence, avoid, sequence.reusable_blocks):
            has_snapshot = await self._load(job, prefix)
            if self._runner.num_slots and not has_snapshot:
                await self._fall_back(job, prefix, avoid)
        begin = self._engine.end_load if sequence.stage is Stage.LOADING else self._engine.add
        self._driver.submit(partial(begin, sequence))
        return None

    async def prefetch(self, job: Job, source: str) -> None:
        """Load the sequence's full blocks, which stay cached once the job is closed."""
        if blocks := len(job.sequence.chain.keys):
            await self._load(job, Prefix(blocks, address=source))

    async def _load(self, job: Job, prefix: Prefix) -> bool:
        """Whether the prefix's snapshot is now there, or on its way to the engine."""
        sequence, kind = job.sequence, Kind.BLOCK
        with self._prefixes.reading_ahead(sequence, prefix) as reading:
            if sequence.stage is not Stage.LOADING:
                await self._reserve(job)
            reading.cancel()
            start = time.monotonic()
            with self._node.tracing.span(
                "fetch prefix", {"daybreak.blocks": prefix.blocks - sequence.blocks}
            ):
                async with contextlib.aclosing(self._prefixes.frames(sequence, prefix)) as frames:
                    async for label, payload in frames:
                        await self._store(sequence, label, payload)
                        kind = label.kind
            observe(self.prefix_wait, time.monotonic() - start)
        return kind is Kind.SNAPSHOT or self._engine.cache.has(
            Kind.SNAPSHOT, sequence.chain.keys[prefix.blocks - 1]
        )

    async def _fall_back(self, job: Job, prefix: Prefix, avoid: list[str]) -> None:
        """Without their snapshot, the blocks that arrived are of use only as far as an earlier one."""
        sequence = job.sequence
        await self._driver.flush()
        avoid = avoid + [member.address for member in prefix.members if self._is_away(member.address)]
        if earlier := await self._prefixes.find(sequence, avoid, min(sequence.blocks, prefix.blocks - 1)):
            await self._load(job, earlier)

    def _is_away(self, address: str) -> bool:
        return self._node.channels.get(address).get_state() != grpc.ChannelConnectivity.READY

    async def _reserve(self, job: Job) -> None:
        job.queued_at = time.monotonic()  # Until now it has waited for other workers.
        self._driver.submit(partial(self._engine.add, job.sequence, load=True))
        await job.until(lambda: job.sequence.stage is Stage.LOADING)

    async def _await_offer(self, name: str, source: str) -> bool:
        request = pb.AwaitOfferRequest(id=name, fingerprint=self._runner.fingerprint)
        try:
            await KvStoreStub(self._node.channels.get(source)).AwaitOffer(request)
        except grpc.aio.AioRpcError as error:
            _report(source, error)
            return False
        return True

    async def _pull(self, sequence: Sequence, name: str, source: str) -> SequenceUpdate | None:
        known = sequence.blocks
        tail_parts = tail_labels(self._runner, sequence, sequence.length)
        unpacker = Unpacker(
            [*(block_label(self._runner, k) for k in sequence.chain.keys[known:]), *tail_parts]
        )
        tail: list[Payload] = []
        gained = SequenceUpdate()
        transport = self._fetcher.transport
        request = pb.PullRequest(
            id=name,
            fingerprint=self._runner.fingerprint,
            known_blocks=known,
            transport=transport.asked_of(source),
        )
        call = wire.call(self._node.channels.get(source), request)
        try:
            async for encoded in call:
                message, data = wire.decode(encoded)
                for label, payload in unpacker.feed(await transport.receive(source, message, data)):
                    self._fetcher.count(source, len(payload))
                    if label in tail_parts:
                        tail.append(payload)
                    else:
                        await self._store(sequence, label, payload)
                gained = message.update
            if not gained.finish_reason:
                if not unpacker.complete or len(gained.token_ids) != 1:
                    raise FrameError("the stream ended early")
                self._driver.submit(
                    partial(self._engine.take_over, sequence, Tail(*tail), gained.token_ids[0])
                )
            return gained
        except FAULTS as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() == PREEMPTED:
                self._driver.submit(partial(self._engine.unload, sequence))
            else:
                _report(source, error)
        finally:
            call.cancel()
        await self._driver.flush()  # So that `sequence.blocks` counts all that did arrive.
        return None

    async def _store(self, sequence: Sequence, label: Label, payload: Payload) -> None:
        if label.kind is Kind.BLOCK:
            self._driver.submit(partial(self._engine.load_block, sequence, payload))
        else:
            self._driver.submit(partial(self._engine.load_snapshot, sequence, label.key, payload))
        self._unflushed += len(payload)
        if self._unflushed > WINDOW_BYTES:
            await self._driver.flush()
            self._unflushed = 0


def _report(address: str, fault: Exception) -> None:
    logger.warning("A hand-over from %s failed: %s. The rest is computed here.", address, describe(fault))
