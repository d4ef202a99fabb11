"""Runs the vision service, which encodes images, caches their embeddings and streams those to workers.

The gateway calls `Encode` and keeps the call open, which pins the embeddings in memory for at most
LEASE_SECONDS. Workers call `FetchEmbeddings` meanwhile. Afterwards the embeddings stay cached by tenant,
cache salt and image hash, within CACHE_BYTES or an eighth of the memory limit, whichever is less. An image is
encoded only if the shared KV store does not have its embeddings either.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import grpc
from opentelemetry.trace import SpanKind
from xxhash import xxh3_64_intdigest

from daybreak.v1 import vision_pb2 as pb
from daybreak.v1.admin_pb2 import StatusDetails, StatusResponse
from daybreak.v1.vision_pb2_grpc import VisionServicer, add_VisionServicer_to_server
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import load_image_processor, open_model
from daybreak_core.cancellation import raise_if_cancelled, run_cancellable
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.host.resources import memory_limit
from daybreak_core.images.base import ImageProcessor, decode_image, stored_size
from daybreak_core.mesh.node import join
from daybreak_core.mesh.rpc import abort
from daybreak_core.mesh.shutdown import DrainSignal
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import duration_histogram, to_durations
from daybreak_core.telemetry.tracing import Tracing
from daybreak_engine.worker.kv_transfer.peers import FINGERPRINT_MISMATCH, FingerprintCheck
from daybreak_engine.worker.model_thread import ModelThread
from kvstore.fetch import open_transport
from kvstore.servicer import Lease, RpcContext
from kvstore.wire import PIECE_BYTES
from vision_svc.batcher import Array, Batcher, Encoder
from vision_svc.cache import EmbeddingCache, Embeddings
from vision_svc.stored import StoredEmbeddings

logger = logging.getLogger(__name__)

CACHE_BYTES = 512 << 20
LEASE_SECONDS = 600.0
# This many images at once have their pixels in memory, and can share a batch.
CONCURRENT_IMAGES = 8
# Larger images are decoded one at a time, since each can take a gigabyte until it has been scaled down.
LARGE_IMAGE_PIXELS = 2**24


class VisionService(VisionServicer):
    """Implements the Vision gRPC service on one vision encoder."""

    def __init__(
        self,
        thread: ModelThread,
        layout: ImageProcessor,
        encoder: Encoder,
        stored: StoredEmbeddings,
        tracing: Tracing,
    ) -> None:
        self._thread, self._stored, self._tracing = thread, stored, tracing
        self._queue_time = duration_histogram()
        self._batcher = Batcher(thread, encoder)
        self._layout = layout
        self._encoder = encoder
        self._fingerprint_check = FingerprintCheck(encoder.fingerprint)
        self._cache = EmbeddingCache(min(CACHE_BYTES, memory_limit() // 8))
        self._image_slots = asyncio.Semaphore(CONCURRENT_IMAGES)
        # A tenant's further images wait here, so that they do not queue ahead of another tenant's image.
        self._tenant_slots = WeakValueDictionary[str, asyncio.Semaphore]()
        self._decoding_large = asyncio.Lock()
        self._unfinished = 0

    def is_idle(self) -> bool:
        """Return whether no image is being encoded or saved, so that a drain may end.

        Embeddings are not migrated: if a worker still needs them, the image is encoded again.
        """
        return not self._unfinished and not self._stored.is_saving

    def counters(self) -> StatusResponse:
        running = min(self._unfinished, CONCURRENT_IMAGES)
        return StatusResponse(
            running=running,
            waiting=self._unfinished - running,
            fallbacks=self._encoder.fallbacks,
            kv_hits_store=self._stored.fetcher.hits["kvstore"],
            busy_seconds=self._thread.busy_seconds,
            peak_device_bytes=self._encoder.peak_device_bytes,
            details=StatusDetails(queue_time=to_durations(self._queue_time)),
        )

    async def Encode(self, request: pb.EncodeRequest, context: RpcContext) -> None:  # type: ignore[override]
        """Compute an image's embeddings unless they are cached, and send one response when they are ready.

        The embeddings are also saved to the shared KV store in the background. They stay pinned in memory,
        for workers to fetch, until the caller ends the call or `LEASE_SECONDS` have passed.
        """
        key = (request.tenant, request.digest, request.cache_salt)
        cached = key in self._cache
        if not cached:
            self._cache.begin(key, partial(self._encode, request))
        with self._cache.hold(key) as embeddings:
            with self._tracing.span("encode", {"daybreak.cached": cached}, SpanKind.SERVER):
                self._stored.save(key, await _result(embeddings, context))
            lease = Lease(LEASE_SECONDS)
            try:
                lease.renew()
                await context.write(pb.EncodeResponse(cached=cached))
                await lease.wait()
            finally:
                lease.end()

    async def FetchEmbeddings(  # type: ignore[override]
        self, request: pb.FetchEmbeddingsRequest, context: RpcContext
    ) -> None:
        """Stream an image's cached embeddings to a worker, in checksummed pieces.

        If the image is still being encoded, this waits for it. The call fails with NOT_FOUND if the image is
        not in this service's memory, and with FAILED_PRECONDITION if the worker's fingerprint does not match
        the encoder's.
        """
        if not self._fingerprint_check.allows(request.fingerprint, context.peer()):
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, FINGERPRINT_MISMATCH)
        key = (request.tenant, request.digest, request.cache_salt)
        if key not in self._cache:
            await abort(context, grpc.StatusCode.NOT_FOUND, "the vision service no longer has them")
        with self._cache.hold(key) as embeddings:
            for rows in await _result(embeddings, context):
                for start in range(0, len(rows), PIECE_BYTES):
                    data = rows[start : start + PIECE_BYTES]
                    await context.write(
                        pb.FetchEmbeddingsResponse(data=data, checksum=xxh3_64_intdigest(data))
                    )

    async def _encode(self, request: pb.EncodeRequest) -> Embeddings:
        """Return an image's embeddings from the shared KV store, or else by running the vision encoder."""
        if stored := await self._stored.load((request.tenant, request.digest, request.cache_salt)):
            return stored
        self._unfinished += 1
        start = time.monotonic()
        try:
            tenant_slots = self._tenant_slots.setdefault(request.tenant, asyncio.Semaphore(CONCURRENT_IMAGES))
            async with tenant_slots, self._image_slots:
                self._queue_time.observe(time.monotonic() - start)
                return await self._batcher.encode(await self._decode(request))
        except RequestError:
            raise
        except Exception:
            logger.exception("Encoding an image failed.")
            raise
        finally:
            self._unfinished -= 1

    async def _decode(self, request: pb.EncodeRequest) -> Array:
        """Decode and preprocess an image off the event loop, and return its tiles' pixels."""
        is_large = (
            math.prod(await run_cancellable(lambda: stored_size(request.image.data))) > LARGE_IMAGE_PIXELS
        )
        async with self._decoding_large if is_large else contextlib.nullcontext():
            return await run_cancellable(partial(self._pixels, request))

    def _pixels(self, request: pb.EncodeRequest) -> Array:
        image, detail = decode_image(request.image.data), request.image.detail
        if self._layout.digest(image, detail) != request.digest:
            raise RequestError(
                "The gateway and the vision service see this image differently. "
                "Start them with the same model and release."
            )
        raise_if_cancelled()
        return self._layout.pixels(image, detail)


async def _result(embeddings: asyncio.Future[Embeddings], context: RpcContext) -> Embeddings:
    """Await the embeddings, and abort the call with a fitting status if encoding failed."""
    try:
        return await embeddings
    except RequestError as error:
        await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Exception as error:
        message = f"The vision encoder failed with {error!r:.300}. See the vision service's log."
        await abort(context, grpc.StatusCode.INTERNAL, message)


def load_vision_model(settings: Settings) -> tuple[Model, ImageProcessor, Encoder]:
    """Load a model's vision encoder. Return the model's description, image processor and encoder.

    Raises SetupError if the model reads only text.
    """
    model = open_model(settings)
    layout = load_image_processor(model)
    if layout is None:
        raise SetupError(
            f"{settings.model} reads only text, so it needs no vision service. Leave this one out."
        )
    from daybreak_engine.runner.vision_encoder import load_encoder  # Imports torch, which takes seconds.

    return model, layout, load_encoder(settings, model)


async def serve(
    settings: Settings,
    load: Callable[[Settings], tuple[Model, ImageProcessor, Encoder]] = load_vision_model,
    drain_signal: DrainSignal | None = None,
) -> None:
    """Run a vision service until it has drained or is cancelled."""
    async with ModelThread("vision") as thread, join(settings, "vision", drain_signal) as node:
        model, layout, encoder = await thread.call(partial(load, settings))
        thread.start_watchdog(settings, encoder.device)
        stored = StoredEmbeddings(node, open_transport(settings, node), encoder.fingerprint)
        stored.add_to(node.server)
        servicer = VisionService(thread, layout, encoder, stored, node.tracing)
        add_VisionServicer_to_server(servicer, node.server)
        await node.start(
            model=model.name,
            fingerprint=encoder.fingerprint,
            max_model_len=model.max_model_len,
            device=encoder.device,
            backend=encoder.backend,
            counters=servicer.counters,
        )
        await node.run(servicer.is_idle)
