"""An engine on the mesh. Prefill and decode are both this, behind different servicers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc
from opentelemetry.trace import SpanKind

from daybreak.errors import ERROR_CODE_KEY, SHUTTING_DOWN
from daybreak.v1 import sequence_pb2
from daybreak.v1.admin_pb2 import StatusDetails, StatusResponse
from daybreak.v1.vision_pb2 import FetchEmbeddingsRequest
from daybreak_core.architectures.description import Model
from daybreak_core.errors import STEP_FAILED, RequestError
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.rpc import abort
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import no_durations, observe
from daybreak_engine.distributed.parallel_config import Grid
from daybreak_engine.scheduler.request import Stage
from daybreak_engine.scheduler.step import Runner
from daybreak_engine.worker.embeddings import Embeddings, EmbeddingsLost
from daybreak_engine.worker.engine_loop import Driver, Job
from daybreak_engine.worker.kv_transfer.offload import Offloader
from daybreak_engine.worker.kv_transfer.peers import Compatibility
from daybreak_engine.worker.kv_transfer.prefix_lookup import Prefixes
from daybreak_engine.worker.kv_transfer.receiver import Loader
from daybreak_engine.worker.kv_transfer.sender import Store
from daybreak_engine.worker.messages import reply_token_ids, write_updates
from daybreak_engine.worker.model_thread import ModelThread
from daybreak_engine.worker.shared_inputs import InputLost, SequenceReader
from kvstore.fetch import Fetcher, open_transport
from kvstore.frame import Kind, Label
from kvstore.index import BlockIndex
from kvstore.placement import Pool
from kvstore.servicer import Context
from kvstore.tiers import Tiers

logger = logging.getLogger(__name__)

Send = Callable[[sequence_pb2.SequenceUpdate], Awaitable[None]]


class StepFailed(Exception):
    """The runner raised while this sequence was in its batch."""


class Worker:
    def __init__(
        self, settings: Settings, node: Node, thread: ModelThread, model: Model, runner: Runner, tiers: Tiers
    ) -> None:
        self._node, self._thread = node, thread
        self._embeddings_wait = no_durations()
        self.device = runner.device
        self._architecture = model.architecture
        self._embeddings = Embeddings()
        self.driver = Driver(thread, runner, settings, model.max_model_len, self._note_pools)
        self._engine = engine = self.driver.engine
        self.reader = SequenceReader(model, engine)
        self._tiers, tiers.listener = tiers, self._note_tiers
        self.index = BlockIndex(
            node.redis, node.key_prefix, node.id, lambda: engine.cache.names() | tiers.names()
        )
        compatibility = Compatibility(runner.fingerprint)
        self._fetcher = Fetcher(node, open_transport(settings, node))
        self._prefixes = Prefixes(node, engine, tiers, self._fetcher, compatibility)
        in_memory = runner.device == "cpu" and Grid.of(settings).size == 1 and not settings.latent_pool_dir
        self.store = Store(engine, tiers, self._fetcher.transport, compatibility, in_memory)
        self.loader = Loader(node, self.driver, self._fetcher, self._prefixes)
        self.offloader = Offloader(engine, tiers, Pool(node))

    def _note_pools(self, kind: Kind, key: bytes, present: bool) -> None:
        self.index.note(name := kind.of(key), present or self._tiers.has(name))

    def _note_tiers(self, name: bytes, present: bool) -> None:
        label = Label.named(name)
        self.index.note(name, present or self._engine.cache.has(label.kind, label.key))

    @contextlib.asynccontextmanager
    async def accept(
        self, name: str, message: sequence_pb2.Sequence, context: Context, *, park: bool = False
    ) -> AsyncIterator[Job]:
        """The life of one call. However it ends, the sequence lets go, and a failure gets its status."""
        try:
            with self._node.tracing.span(name, kind=SpanKind.SERVER) as span:
                sequence = await self.reader.read(message, park=park)
                async with asyncio.timeout(None) as stay:
                    job = Job(sequence, message, span, lambda: None if stay.expired() else stay.reschedule(0))
                    self.driver.open(job)
                    try:
                        yield job
                    finally:
                        self.driver.close(job)
                        self.offloader.note_end(sequence)
                        span.set_attributes(_token_counts(job))
        except TimeoutError:
            await abort(context, grpc.StatusCode.UNAVAILABLE, "it drains", ((ERROR_CODE_KEY, SHUTTING_DOWN),))
        except RequestError as error:
            code = ((ERROR_CODE_KEY, error.code),) if error.code else ()
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error), code)
        except (EmbeddingsLost, InputLost) as error:
            await abort(context, grpc.StatusCode.ABORTED, str(error))
        except StepFailed as error:
            await abort(context, grpc.StatusCode.INTERNAL, str(error), ((ERROR_CODE_KEY, STEP_FAILED),))

    async def run(self, job: Job, send: Send, source: str = "") -> sequence_pb2.SequenceUpdate | None:
        """Send the sequence's updates until its reply is complete. If it parks, return the last, unsent."""

        has_drawn = False

        async def report(update: sequence_pb2.SequenceUpdate) -> None:
            nonlocal has_drawn
            if not has_drawn:
                update.load.CopyFrom(self.driver.load())
                has_drawn = bool(update.token_ids)
            update.kv_is_full = self._engine.cache.is_full
            await send(update)

        if gained := await self.loader.start(job, source):
            await report(gained)
            if gained.finish_reason:
                return None
        while True:
            await job.until(lambda: job.updates or job.missing_images)
            if updates := job.updates:
                job.updates = []
                last = updates[-1]
                if isinstance(last.error, RequestError):
                    raise last.error
                if last.error:
                    raise StepFailed(
                        f"The model failed on {self._node.id} with {last.error!r:.300}. See its log."
                    )
                if earlier := updates[:-1] if last.parked else updates:
                    await report(write_updates(earlier))
                if last.token_ids:
                    self.offloader.note_progress(job.sequence)
                if last.parked:
                    update = write_updates([last])
                    update.load.CopyFrom(self.driver.load())
                    return update
                if last.finish_reason:
                    return None
            if job.missing_images:
                await self._supply_images(job)

    async def _supply_images(self, job: Job) -> None:
        message, images, job.missing_images = job.message, job.missing_images, []
        sources = {span.offset: span.source for span in message.images}
        for image in images:
            request = FetchEmbeddingsRequest(
                tenant=message.tenant,
                cache_salt=message.cache_salt,
                digest=image.span.digest,
                fingerprint=self._engine.runner.fingerprint,
            )
            channel = self._node.channels.get(sources[image.span.offset])
            shape, start = (len(image.positions), self._architecture.hidden_size), time.monotonic()
            with self._node.tracing.span("fetch embeddings", {"daybreak.bytes": 4 * shape[0] * shape[1]}):
                rows = await self._embeddings.fetch(channel, request, shape)
            observe(self._embeddings_wait, time.monotonic() - start)
            self.driver.submit(partial(setattr, image, "rows", rows))

    def counters(self) -> StatusResponse:
        engine, runner = self._engine, self._engine.runner
        stages = [sequence.stage for sequence in self.driver.jobs]
        usage = runner.usage()
        waits = {
            "hand_over": self.store.hand_over_wait,
            "prefix": self.loader.prefix_wait,
            "embeddings": self._embeddings_wait,
        }
        status = StatusResponse(
            running=stages.count(Stage.RUNNING) + stages.count(Stage.LOADING),
            waiting=stages.count(Stage.WAITING) + stages.count(Stage.NEW),
            prefilled_tokens=engine.prefilled_tokens,
            decoded_tokens=engine.decoded_tokens,
            kv_bytes_sent=self.store.bytes_sent,
            kv_bytes_received=self._fetcher.bytes_received,
            kv_bytes_from=self._fetcher.bytes_from,
            kv_hits_pages=self._prefixes.page_hits,
            kv_hits_peers=self._fetcher.hits["prefill"] + self._fetcher.hits["decode"],
            kv_hits_store=self._fetcher.hits["kvstore"],
            kv_saves_pending=self.offloader.unfinished,
            kv_blocks_held=engine.cache.blocks_held,
            kv_cache_usage=engine.cache.pages.held / engine.cache.pages.size,
            busy_seconds=self._thread.busy_seconds,
            peak_memory_bytes=usage.memory_bytes,
            peak_device_bytes=usage.device_bytes,
            details=StatusDetails(
                queue_time=self.driver.queue_time,
                transfer_wait=waits,
                expert_tokens=usage.expert_tokens.sum(axis=0).tolist(),
                expert_imbalance={
                    layer: tokens.max() / tokens.mean()
                    for layer, tokens in zip(usage.layers.tolist(), usage.expert_tokens, strict=True)
                    if tokens.any()
                },
            ),
            cached_tokens=engine.scheduler.cached_tokens,
            preemptions=engine.scheduler.preemptions,
            guessed_tokens=engine.guessed_tokens,
            confirmed_tokens=engine.confirmed_tokens,
            fallbacks=runner.fallbacks,
            ranks=runner.ranks if runner.ranks > 1 or runner.communication_seconds else None,
            communication_seconds=runner.communication_seconds or None,
        )
        status.MergeFrom(self._tiers.counters())
        return status


def _token_counts(job: Job) -> dict[str, int]:
    given = job.message.prompt_length + len(reply_token_ids(job.message))
    return {
        "daybreak.given_tokens": given,
        "daybreak.cached_tokens": job.sequence.cached_tokens or 0,
        "daybreak.gained_tokens": job.sequence.length - given,
    }
