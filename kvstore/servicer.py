"""Serves cached KV blocks or image embeddings to peers, from a worker, store node or vision service.

It also defines `Lease`, the timeout on memory that a service keeps allocated for a peer to fetch.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.mesh.rpc import abort
from daybreak_core.tasks import discard
from kvstore import wire
from kvstore.frame import FrameHeader, Payload
from kvstore.shards import Selections, read_selections
from kvstore.transport import Transport
from kvstore.wire import INLINE_BYTES, TransferChunk, pack

RpcContext = grpc.aio.ServicerContext[Any, Any]
# Returns a cached item's bytes, or None on a miss. Any thread may call it. The bool says whether to count the
# read as a cache hit.
Read = Callable[[FrameHeader, bool], bytes | None]
# The next frames' payloads, which are none at a miss, or a message that refers the caller elsewhere for them.
Batch = Sequence[Payload] | pb.FetchResponse

MAX_BATCH_FRAMES = 1024
# How much is read from a cache tier at a time. More would only delay a slow disk's first message.
_TIER_BATCH_BYTES = 2 << 20


class Lease:
    """Times out memory that is kept allocated for a peer to fetch, so that a dead peer cannot leak it.

    The owner of the memory awaits `wait`, and then frees the memory. `wait` returns when `end` is called, or
    `seconds` after the latest `renew`. There is no deadline until the first `renew`.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._ended = asyncio.Event()

    def renew(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._ended.is_set():
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self.end)

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._ended.set()

    async def wait(self) -> None:
        await self._ended.wait()


class KVSourceServicer:
    """Implements the gRPC calls by which peers read this service's KV blocks: `Fetch` and `Release`.

    Store nodes, the vision service, workers and ranks subclass it. The constructor's `read` returns an item's
    bytes, or None on a miss. `is_in_memory` says whether `read` is quick enough for the event loop.
    """

    shard_id = b""  # A rank's `Shard.id`.

    def __init__(self, transport: Transport, read: Read, is_in_memory: Callable[[FrameHeader], bool]) -> None:
        self.bytes_sent = 0
        self._transport = transport
        self._read = read
        self._is_in_memory = is_in_memory

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the KvStore methods that this object has on `server`.

        This replaces the generated function, because `Fetch` writes bytes that `wire` has already encoded.
        """
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in pb.DESCRIPTOR.services_by_name["KvStore"].methods:
            if serve := getattr(self, method.name, None):
                parse = getattr(pb, method.input_type.name).FromString
                write = getattr(pb, method.output_type.name).SerializeToString
                if method.client_streaming:
                    handlers[method.name] = grpc.stream_stream_rpc_method_handler(serve, parse, write)
                elif method.server_streaming:
                    handlers[method.name] = grpc.unary_stream_rpc_method_handler(serve, parse)
                else:
                    handlers[method.name] = grpc.unary_unary_rpc_method_handler(serve, parse, write)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])

    async def Fetch(self, request: pb.FetchRequest, context: RpcContext) -> None:
        if request.shard != self.shard_id:
            await abort(context, grpc.StatusCode.UNAVAILABLE, "another process is at its address")
        try:
            headers = [FrameHeader.named(name) for name in request.names]
            selections = read_selections(request.selections)
        except ValueError as error:
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await self._send(headers, selections, request, context)

    async def Release(self, request: pb.ReleaseRequest, context: RpcContext) -> pb.ReleaseResponse:
        self._transport.release(request.ticket)
        return pb.ReleaseResponse()

    async def _next_batch(self, headers: Sequence[FrameHeader], request: pb.FetchRequest) -> Batch:
        """Read the first few of the frames that `headers` name. Those on a disk are read by a thread."""

        def read(wanted: Iterable[FrameHeader]) -> list[Payload]:
            payloads: list[Payload] = []
            size = 0
            for header in wanted:
                if size >= _TIER_BATCH_BYTES or (payload := self._read(header, not request.is_copy)) is None:
                    break
                payloads.append(payload)
                size += len(payload)
            return payloads

        if self._is_in_memory(headers[0]):
            return read(takewhile(self._is_in_memory, headers))
        return await asyncio.to_thread(read, headers)

    def _count_sent(self, size: int, request: pb.FetchRequest) -> None:
        if not request.is_internal:
            self.bytes_sent += size

    async def _send(
        self,
        headers: Sequence[FrameHeader],
        selections: Selections,
        request: pb.FetchRequest,
        context: RpcContext,
    ) -> None:
        """Stream the selected part of each frame to the caller, up to the first miss or referral.

        The next batch is read while one is being sent.
        """
        referrals: list[pb.FetchResponse] = []

        async def prepare(start: int) -> tuple[int, list[TransferChunk]]:
            wanted = headers[start : start + MAX_BATCH_FRAMES]
            if isinstance(batch := await self._next_batch(wanted, request), pb.FetchResponse):
                referrals.append(batch)
                return 0, []
            if sum(map(len, batch)) <= INLINE_BYTES:
                return len(batch), _select_and_pack(wanted, batch, selections)
            return len(batch), await asyncio.to_thread(_select_and_pack, wanted, batch, selections)

        async def chunks() -> AsyncGenerator[TransferChunk, None]:
            done, (count, ready) = 0, await prepare(0) if headers else (0, [])
            while count:
                done += count
                coming = asyncio.create_task(prepare(done)) if done < len(headers) else None
                try:
                    for chunk in ready:
                        yield chunk
                    count, ready = await coming if coming else (0, [])
                finally:
                    if coming:
                        discard(coming)

        async def write(message: bytes, size: int) -> None:
            await context.write(message)
            self._count_sent(size, request)

        async with contextlib.aclosing(chunks()) as packed:
            await self._transport.send(packed, write, request.transport)
        for referral in referrals:
            await context.write(wire.encode(referral))


def _select_and_pack(
    headers: Sequence[FrameHeader], payloads: Sequence[Payload], selections: Selections
) -> list[TransferChunk]:
    """Cut the selected part out of each payload, add checksums, and divide the frames into messages."""
    frames = (
        (header, selections[header.kind].take(payload) if header.kind in selections else payload)
        for header, payload in zip(headers, payloads, strict=False)
    )
    return list(pack(frames))
