"""Serves requests on one engine.

Prefill and decode workers are both a `Worker`, behind different gRPC services.

A request is one coroutine on the event loop, which its gateway's stream starts (see `gateway_stream`):

1. `Worker.accept` builds the engine request and its `RequestHandle`, and frees both however it ends.
2. `Worker.run` has `KVReceiver.start` load any KV that the prefill worker, other workers or offload caches
   have, and add the request to the engine.
3. `Worker.run` then connects the handle to the stream, and sleeps while `EngineLoop` passes each step's
   outputs from one to the other. It wakes at the end, or to fetch an image's embeddings if the engine has to
   compute one of the image's positions.

The engine steps on its own thread (see `engine_loop`), and KV moves as `kv_transfer` describes.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import grpc
from opentelemetry.trace import SpanKind

from daybreak.v1 import sequence_pb2
from daybreak.v1.admin_pb2 import StatusDetails, StatusResponse
from daybreak.v1.vision_pb2 import FetchEmbeddingsRequest
from daybreak.v1.worker_stream_pb2 import WorkerMessage
from daybreak_core.architectures.description import Model
from daybreak_core.errors import STEP_FAILED, RequestError
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import duration_histogram, to_durations
from daybreak_engine.scheduler.request import EngineCoreOutput, Request, RequestStatus
from daybreak_engine.scheduler.step import Runner, RunnerLost, RunnerUsage
from daybreak_engine.worker.embeddings import EmbeddingsFetcher, EmbeddingsLost
from daybreak_engine.worker.engine_loop import EngineLoop, RequestHandle
from daybreak_engine.worker.gateway_stream import CallError, GatewayStreams, SequenceCall
from daybreak_engine.worker.kv_transfer.connector import KVConnector
from daybreak_engine.worker.messages import reply_token_ids, write_update
from daybreak_engine.worker.model_thread import ModelThread
from daybreak_engine.worker.shared_inputs import InputLost, RequestReader
from kvstore.frame import FrameHeader, FrameKind
from kvstore.index import BlockIndex
from kvstore.tiers import Tiers

logger = logging.getLogger(__name__)

# How long a status report waits for the runner's usage. Gateways take a worker that is slow to report for
# dead, so it then gives the previous figures.
USAGE_WAIT_SECONDS = 0.25


class StepFailed(Exception):
    """Signals that a step failed while this request was in its batch."""


class Worker:
    """Serves one engine to gateways: runs requests, exchanges KV with peers, and reports counters."""

    def __init__(
        self, settings: Settings, node: Node, thread: ModelThread, model: Model, runner: Runner, tiers: Tiers
    ) -> None:
        self._node, self._thread = node, thread
        self._embeddings_wait = duration_histogram()
        self._usage = RunnerUsage()  # The latest that the runner has reported.
        self._usage_read: asyncio.Task[None] | None = None
        self.device = runner.device
        self._architecture = model.architecture
        self._embeddings = EmbeddingsFetcher()
        self.engine_loop = EngineLoop(
            thread, runner, settings, model.max_model_len, self._on_pool_change, self._on_progress
        )
        self.streams = GatewayStreams(self._report_load)
        self._engine = engine = self.engine_loop.engine
        self.reader = RequestReader(model, engine)
        self._tiers, tiers.listener = tiers, self._on_tier_change
        self.index = BlockIndex(
            node.redis, node.key_prefix, node.id, lambda: engine.kv_cache_manager.names() | tiers.names()
        )
        self.kv = KVConnector(settings, node, self.engine_loop, tiers, thread.fail)

    def _on_pool_change(self, kind: FrameKind, key: bytes, present: bool) -> None:
        """Update the Redis index when a KV block or state checkpoint enters or leaves the prefix cache.

        The index tells other services what this worker has cached. An evicted entry stays listed if this
        worker still has a copy in host memory or on disk.
        """
        self.index.record(name := kind.of(key), present or self._tiers.has(name))

    def _on_tier_change(self, name: bytes, present: bool) -> None:
        """Update the Redis index when a copy offloaded to host memory or disk is added or evicted.

        The index tells other services what this worker has cached. `name` identifies a KV block or a state
        checkpoint. An evicted entry stays listed if the KV cache still has it.
        """
        header = FrameHeader.named(name)
        self.index.record(name, present or self._engine.kv_cache_manager.has(header.kind, header.key))

    def _on_progress(self, request: Request) -> None:
        self.kv.offloader.on_progress(request)

    def _report_load(self, message: WorkerMessage) -> None:
        message.load.CopyFrom(self.engine_loop.load())
        message.kv_is_full = self._engine.kv_cache_manager.is_full

    @contextlib.asynccontextmanager
    async def accept(
        self,
        name: str,
        message: sequence_pb2.Sequence,
        reject: Callable[[], None],
        *,
        hold_for_transfer: bool = False,
    ) -> AsyncIterator[RequestHandle]:
        """Build the engine request for a sequence, and yield its handle for the duration of the block.

        The request is not added to the engine until `run` is called. With `hold_for_transfer`, it stops after
        one token and keeps its KV for another worker to pull. On exit, the request is aborted if unfinished,
        and its blocks are queued for offloading. Known failures are raised as CallError.

        `name` names the trace span. A drain calls `reject` to have the block cancelled.
        """
        try:
            with self._node.tracing.span(name, kind=SpanKind.SERVER) as span:
                request = await self.reader.read(message, hold_for_transfer=hold_for_transfer)
                handle = RequestHandle(request, message, span, reject)
                self.engine_loop.open(handle)
                try:
                    yield handle
                finally:
                    self.engine_loop.close(handle)
                    self.kv.offloader.on_finish(request)
                    if span.is_recording():
                        span.set_attributes(_token_counts(handle))
        except RequestError as error:
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, str(error), error.code or "") from None
        except (EmbeddingsLost, InputLost) as error:
            raise CallError(grpc.StatusCode.ABORTED, str(error)) from None
        except StepFailed as error:
            raise CallError(grpc.StatusCode.INTERNAL, str(error), STEP_FAILED) from None

    async def run(
        self,
        handle: RequestHandle,
        call: SequenceCall,
        on_update: Callable[[sequence_pb2.SequenceUpdate], None] = lambda update: None,
    ) -> sequence_pb2.SequenceUpdate | None:
        """Add a request to the engine, and send its output on `call` until it finishes.

        The request's KV is pulled from the source that `call` names, if there is one. `on_update` sees each
        of the engine's updates that is sent, but no plain token. Return None when the output is complete.

        A request may instead stop early so that another worker continues it, and its last update is then
        returned. After prefill that update has been sent too. In a migration it has not.

        Raise StepFailed if the request's step fails, RequestError if its grammar does, and EmbeddingsLost if
        an image's embeddings cannot be fetched.
        """
        is_prefill = handle.request.hold_for_transfer
        last: list[EngineCoreOutput] = []

        def on_output(output: EngineCoreOutput) -> None:
            if output.finish_reason or output.error or output.held_for_transfer:
                last.append(output)
            if not output.error and (is_prefill or not output.held_for_transfer):
                try:
                    on_update(update := write_update(output))
                    call.send(update)
                except Exception as error:  # The step's other outputs must still be delivered.
                    call.fail(error)

        if sender_update := await self.kv.receiver.start(handle, call.start.source):
            if handle.request.sampling.prompt_logprobs is None:  # The gateway has them from the sender.
                sender_update.ClearField("prompt_logprobs")
            call.send(sender_update)
            if sender_update.finish_reason:
                return None
        handle.listen(call.send_token, on_output)
        while not last:
            await handle.until(lambda: last or handle.missing_images)
            if not last:
                await self._supply_images(handle)
        output = last.pop()
        if isinstance(output.error, RequestError):
            raise output.error
        if output.error:
            raise StepFailed(f"The model failed on {self._node.id} with {output.error!r:.300}. See its log.")
        return write_update(output) if output.held_for_transfer else None

    async def _supply_images(self, handle: RequestHandle) -> None:
        """Fetch the embeddings that the request is blocked on, and give them to the engine."""
        message, images, handle.missing_images = handle.message, handle.missing_images, []
        sources = {span.offset: span.source for span in message.images}
        for image in images:
            rpc_request = FetchEmbeddingsRequest(
                tenant=message.tenant,
                cache_salt=message.cache_salt,
                digest=image.span.digest,
                fingerprint=self._engine.runner.fingerprint,
            )
            channel = self._node.channels.get(sources[image.span.offset])
            shape, start = (len(image.positions), self._architecture.hidden_size), time.monotonic()
            with self._node.tracing.span("fetch embeddings", {"daybreak.bytes": 4 * shape[0] * shape[1]}):
                rows = await self._embeddings.fetch(channel, rpc_request, shape)
            self._embeddings_wait.observe(time.monotonic() - start)
            self.engine_loop.submit(partial(setattr, image, "rows", rows))

    async def _read_usage(self) -> None:
        with contextlib.suppress(RunnerLost):  # The worker is about to exit.
            self._usage = await asyncio.to_thread(self._engine.runner.usage)

    async def counters(self) -> StatusResponse:
        """Return the worker's current counters, for `daybreak status` and the metrics."""
        if self._usage_read is None or self._usage_read.done():
            self._usage_read = asyncio.create_task(self._read_usage())
        await asyncio.wait([self._usage_read], timeout=USAGE_WAIT_SECONDS)
        engine, runner, usage = self._engine, self._engine.runner, self._usage
        statuses = [request.status for request in self.engine_loop.handles]
        status = StatusResponse(
            running=statuses.count(RequestStatus.RUNNING) + statuses.count(RequestStatus.LOADING_KV),
            waiting=statuses.count(RequestStatus.WAITING) + statuses.count(RequestStatus.NEW),
            prefilled_tokens=engine.prefilled_tokens,
            decoded_tokens=engine.decoded_tokens,
            kv_blocks_held=engine.kv_cache_manager.blocks_held,
            kv_cache_usage=engine.kv_cache_manager.pages.held / engine.kv_cache_manager.pages.size,
            busy_seconds=self._thread.busy_seconds,
            peak_memory_bytes=usage.memory_bytes,
            peak_device_bytes=usage.device_bytes,
            details=StatusDetails(
                queue_time=to_durations(self.engine_loop.queue_time),
                transfer_wait={"embeddings": to_durations(self._embeddings_wait)},
                expert_tokens=usage.expert_tokens.sum(axis=0).tolist(),
                expert_imbalance={
                    layer: tokens.max() / tokens.mean()
                    for layer, tokens in zip(usage.layers.tolist(), usage.expert_tokens, strict=True)
                    if tokens.any()
                },
            ),
            cached_tokens=engine.scheduler.cached_tokens,
            preemptions=engine.scheduler.preemptions,
            guessed_tokens=engine.num_draft_tokens,
            confirmed_tokens=engine.num_accepted_tokens,
            fallbacks=runner.fallbacks,
            ranks=runner.ranks if runner.ranks > 1 or runner.communication_seconds else None,
            communication_seconds=runner.communication_seconds or None,
        )
        status.MergeFrom(self._tiers.counters())
        status.MergeFrom(self.kv.counters())
        return status


def _token_counts(handle: RequestHandle) -> dict[str, int]:
    """Return a request's token counts as attributes for its trace span."""
    given = handle.message.prompt_length + len(reply_token_ids(handle.message))
    return {
        "daybreak.given_tokens": given,
        "daybreak.cached_tokens": handle.request.cached_tokens or 0,
        "daybreak.gained_tokens": handle.request.num_tokens - given,
    }
