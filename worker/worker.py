"""An engine on the mesh. Prefill and decode are both this, behind different servicers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial

import grpc

from daybreak.errors import ERROR_CODE_KEY
from daybreak.v1 import sequence_pb2
from daybreak.v1.admin_pb2 import StatusResponse
from daybreak.v1.kvstore_pb2_grpc import add_KvStoreServicer_to_server
from daybreak.v1.vision_pb2 import FetchEmbeddingsRequest
from engine.sequence import Sequence, Stage
from engine.step import Runner
from families.description import Model
from families.registry import open_model
from kvstore.index import BlockIndex
from mesh.errors import RequestError
from mesh.node import Node, join
from mesh.settings import Role, Settings
from worker.driver import Driver, Job
from worker.embeddings import EmbeddingsLost, fetch_embeddings
from worker.loader import Loader
from worker.messages import read_request, write_updates
from worker.peers import Compatibility
from worker.store import Context, Store
from worker.thread import ModelThread

logger = logging.getLogger(__name__)

# Longer prompts are read and hashed off the event loop.
_INLINE_TOKENS = 8192

Load = Callable[[Settings], tuple[Model, Runner]]
Send = Callable[[sequence_pb2.SequenceUpdate], Awaitable[None]]


class StepFailed(Exception):
    """The runner raised while this sequence was in its batch."""


class Worker:
    def __init__(
        self, settings: Settings, node: Node, thread: ModelThread, model: Model, runner: Runner
    ) -> None:
        self._node = node
        self.device = runner.device
        self._architecture = model.architecture
        self.index: BlockIndex = BlockIndex(
            node.redis, node.key_prefix, node.id, lambda: self._engine.cache.contents()
        )
        self.driver = Driver(thread, runner, settings, model.max_model_len, self.index.note)
        self._engine = self.driver.engine
        compatibility = Compatibility(runner.fingerprint)
        self.store = Store(self._engine, compatibility)
        self._loader = Loader(node, self.driver, self.index, compatibility)

    @contextlib.asynccontextmanager
    async def accept(
        self, message: sequence_pb2.Sequence, context: Context, *, park: bool = False
    ) -> AsyncIterator[Job]:
        """The life of one call. However it ends, the sequence lets go, and a failure gets its status."""

        def prepare() -> Sequence:
            return self._engine.prepare(read_request(message, self._architecture, park=park))

        try:
            is_long = len(message.token_ids) > _INLINE_TOKENS
            job = self.driver.open(await asyncio.to_thread(prepare) if is_long else prepare())
            try:
                yield job
            finally:
                self.driver.close(job)
        except RequestError as error:
            code = ((ERROR_CODE_KEY, error.code),) if error.code else ()
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error), code)
        except EmbeddingsLost as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        except StepFailed as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))

    async def run(self, job: Job, message: sequence_pb2.Sequence, send: Send, source: str = "") -> None:
        """Send the sequence's updates until its reply is complete, or it is parked."""
        if gained := await self._loader.start(job, message.id, source):
            await send(gained)
            if gained.finish_reason:
                return
        while True:
            await job.until(lambda: job.updates or job.missing_images)
            if updates := job.updates:
                job.updates = []
                if error := updates[-1].error:
                    raise StepFailed(f"The model failed on {self._node.id} with {error!r:.300}. See its log.")
                await send(write_updates(updates))
                if updates[-1].finish_reason or (job.sequence.park and updates[-1].token_ids):
                    return
            if job.missing_images:
                await self._supply_images(job, message)

    async def _supply_images(self, job: Job, message: sequence_pb2.Sequence) -> None:
        images, job.missing_images = job.missing_images, []
        sources = {span.offset: span.source for span in message.images}
        for image in images:
            request = FetchEmbeddingsRequest(
                tenant=message.tenant, digest=image.span.digest, fingerprint=self._engine.runner.fingerprint
            )
            channel = self._node.channels.get(sources[image.span.offset])
            rows = await fetch_embeddings(
                channel, request, (len(image.positions), self._architecture.hidden_size)
            )
            self.driver.submit(partial(setattr, image, "rows", rows))

    def counters(self) -> StatusResponse:
        engine = self._engine
        stages = [sequence.stage for sequence in self.driver.jobs]
        return StatusResponse(
            running=stages.count(Stage.RUNNING) + stages.count(Stage.LOADING),
            waiting=stages.count(Stage.WAITING) + stages.count(Stage.NEW),
            prefilled_tokens=engine.prefilled_tokens,
            decoded_tokens=engine.decoded_tokens,
            kv_bytes_sent=self.store.bytes_sent,
            kv_bytes_received=self._loader.bytes_received,
            kv_blocks_held=engine.cache.blocks_held,
            cached_tokens=engine.scheduler.cached_tokens,
            preemptions=engine.scheduler.preemptions,
            guessed_tokens=engine.guessed_tokens,
            confirmed_tokens=engine.confirmed_tokens,
            fallbacks=engine.runner.fallbacks,
        )


def load_model(settings: Settings) -> tuple[Model, Runner]:
    model = open_model(settings)
    from engine.runner import load_runner  # Imports torch, which takes seconds.

    return model, load_runner(settings, model)


async def serve_worker(
    settings: Settings, role: Role, load: Load, add_servicer: Callable[[Worker, grpc.aio.Server], None]
) -> None:
    """Run until cancelled. A fault of the engine itself is raised, so that the process is replaced."""
    async with ModelThread("engine") as thread, join(settings, role) as node:
        model, runner = await thread.call(partial(load, settings))
        if (pool_tokens := runner.num_pages * runner.page_tokens) < model.max_model_len:
            message = "The KV pool limits the context to %d of %d tokens. See --kv-cache-memory-bytes."
            logger.warning(message, pool_tokens, model.max_model_len)
        worker = Worker(settings, node, thread, model, runner)
        add_KvStoreServicer_to_server(worker.store, node.server)
        add_servicer(worker, node.server)
        await node.start(
            model=model.name,
            fingerprint=runner.fingerprint,
            max_model_len=min(model.max_model_len, pool_tokens),
            device=runner.device,
            backend=runner.backend,
            counters=worker.counters,
        )
        await _together(node.run_forever(), thread.watch(), worker.index.run())


async def _together(*coroutines: Coroutine[None, None, None]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for coroutine in coroutines:
                tasks.create_task(coroutine)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
