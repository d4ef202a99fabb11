"""The vision service: turns each image into embeddings once, and gives them to workers."""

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
from daybreak_core.architectures.registry import open_model
from daybreak_core.cancellation import raise_if_cancelled, run_cancellable
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.host.resources import memory_limit
from daybreak_core.images.base import ImageLayout, decode_image, image_layout, stored_size
from daybreak_core.mesh.node import join
from daybreak_core.mesh.rpc import abort
from daybreak_core.mesh.shutdown import Departure
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import no_durations, observe
from daybreak_core.telemetry.tracing import Tracing
from daybreak_engine.worker.kv_transfer.peers import MISMATCH, Compatibility
from daybreak_engine.worker.model_thread import ModelThread
from kvstore.fetch import open_transport
from kvstore.servicer import Context, Lease
from kvstore.wire import PIECE_BYTES
from vision_svc.batcher import Array, Batcher, Encoder
from vision_svc.cache import EmbeddingCache, Embeddings
from vision_svc.stored import StoredEmbeddings

logger = logging.getLogger(__name__)

CACHE_BYTES = 512 << 20
LEASE_SECONDS = 600.0
# So many images at once have their pixels in memory, and can share a pass.
CONCURRENT_IMAGES = 8
# Larger images are decoded one at a time, since each can take a gigabyte until it has been scaled down.
LARGE_IMAGE_PIXELS = 2**24


class Servicer(VisionServicer):
    def __init__(
        self,
        thread: ModelThread,
        layout: ImageLayout,
        encoder: Encoder,
        stored: StoredEmbeddings,
        tracing: Tracing,
    ) -> None:
        self._thread, self._stored, self._tracing = thread, stored, tracing
        self._queue_time = no_durations()
        self._batcher = Batcher(thread, encoder)
        self._layout = layout
        self._encoder = encoder
        self._compatibility = Compatibility(encoder.fingerprint)
        self._cache = EmbeddingCache(min(CACHE_BYTES, memory_limit() // 8))
        self._turns = asyncio.Semaphore(CONCURRENT_IMAGES)
        # A tenant's further images wait here, so that another tenant's image is next in line for a turn.
        self._tenant_turns = WeakValueDictionary[str, asyncio.Semaphore]()
        self._decoding_large = asyncio.Lock()
        self._unfinished = 0

    def is_idle(self) -> bool:
        """Embeddings do not move in a drain. A worker that still needs them has them encoded again."""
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
            details=StatusDetails(queue_time=self._queue_time),
        )

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> None:  # type: ignore[override]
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
        self, request: pb.FetchEmbeddingsRequest, context: Context
    ) -> None:
        if not self._compatibility.allows(request.fingerprint, context.peer()):
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, MISMATCH)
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
        if stored := await self._stored.load((request.tenant, request.digest, request.cache_salt)):
            return stored
        self._unfinished += 1
        start = time.monotonic()
        try:
            own_turns = self._tenant_turns.setdefault(request.tenant, asyncio.Semaphore(CONCURRENT_IMAGES))
            async with own_turns, self._turns:
                observe(self._queue_time, time.monotonic() - start)
                return await self._batcher.encode(await self._decode(request))
        except RequestError:
            raise
        except Exception:
            logger.exception("Encoding an image failed.")
            raise
        finally:
            self._unfinished -= 1

    async def _decode(self, request: pb.EncodeRequest) -> Array:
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


async def _result(embeddings: asyncio.Future[Embeddings], context: Context) -> Embeddings:
    try:
        return await embeddings
    except RequestError as error:
        await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Exception as error:
        message = f"The vision tower failed with {error!r:.300}. See the vision service's log."
        await abort(context, grpc.StatusCode.INTERNAL, message)


def load_tower(settings: Settings) -> tuple[Model, ImageLayout, Encoder]:
    model = open_model(settings)
    layout = image_layout(model)
    if layout is None:
        raise SetupError(
            f"{settings.model} reads only text, so it needs no vision service. Leave this one out."
        )
    from daybreak_engine.runner.vision_encoder import load_encoder  # Imports torch, which takes seconds.

    return model, layout, load_encoder(settings, model)


async def serve(
    settings: Settings,
    load: Callable[[Settings], tuple[Model, ImageLayout, Encoder]] = load_tower,
    departure: Departure | None = None,
) -> None:
    async with ModelThread("vision") as thread, join(settings, "vision", departure) as node:
        model, layout, encoder = await thread.call(partial(load, settings))
        thread.start_watchdog(settings, encoder.device)
        stored = StoredEmbeddings(node, open_transport(settings, node), encoder.fingerprint)
        stored.add_to(node.server)
        servicer = Servicer(thread, layout, encoder, stored, node.tracing)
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
