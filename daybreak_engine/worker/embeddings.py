"""Fetches an image's embeddings from the vision service that encoded it."""

import asyncio
from weakref import WeakValueDictionary

import grpc
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from daybreak.v1.vision_pb2 import FetchEmbeddingsRequest
from daybreak.v1.vision_pb2_grpc import VisionStub


class EmbeddingsLost(Exception):
    """Signals that an image's embeddings are gone or damaged.

    A worker cannot encode images, so it answers ABORTED, and the gateway has the image encoded again.
    """

    def __init__(self, reason: str | None) -> None:
        super().__init__(f"An image's embeddings could not be fetched: {reason}. Encode it again.")


class EmbeddingsFetcher:
    """Fetches image embeddings, and keeps one copy for all the requests that are using an image."""

    def __init__(self) -> None:
        # Keyed by tenant, cache salt and digest. An entry lasts as long as a request refers to it.
        self._rows = WeakValueDictionary[tuple[str, bytes, bytes], NDArray[np.float32]]()
        self._locks = WeakValueDictionary[tuple[str, bytes, bytes], asyncio.Lock]()

    async def fetch(
        self, channel: grpc.aio.Channel, request: FetchEmbeddingsRequest, shape: tuple[int, int]
    ) -> NDArray[np.float32]:
        """Fetch an image's embeddings from the vision service at `channel`, or raise EmbeddingsLost.

        `shape` is the expected [placeholder tokens, hidden size]. If another request is already using the
        image, its copy is returned.
        """
        key = request.tenant, request.cache_salt, request.digest
        async with self._locks.setdefault(key, asyncio.Lock()):
            rows = self._rows.get(key)
            if rows is None or rows.shape != shape:
                rows = self._rows[key] = await _fetch(channel, request, shape)
            return rows


async def _fetch(
    channel: grpc.aio.Channel, request: FetchEmbeddingsRequest, shape: tuple[int, int]
) -> NDArray[np.float32]:
    data = bytearray()
    call = VisionStub(channel).FetchEmbeddings(request)
    try:
        async for message in call:
            piece = message.data
            if xxh3_64_intdigest(piece) != message.checksum:
                raise EmbeddingsLost("they do not match their checksum")
            data += piece
    except grpc.aio.AioRpcError as error:
        raise EmbeddingsLost(error.details()) from None
    finally:
        call.cancel()
    if len(data) != 4 * shape[0] * shape[1]:
        raise EmbeddingsLost(f"{len(data)} bytes came for {shape[0]} placeholders of width {shape[1]}")
    return np.frombuffer(data, "<f4").reshape(shape)
