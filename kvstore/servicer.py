"""Serves cached KV blocks or image embeddings to peers, from a worker, store node or vision service.

It also defines `Lease`, the timeout on memory that a service keeps allocated for a peer to fetch.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.mesh.rpc import abort
from daybreak_core.tasks import discard
from kvstore import wire
from kvstore.frame import Frame, FrameHeader
from kvstore.transport import Transport
from kvstore.wire import TransferChunk, pack

RpcContext = grpc.aio.ServicerContext[Any, Any]
# Returns a cached item's bytes, or None on a miss. Any thread may call it. The bool says whether to count the
# read as a cache hit.
Read = Callable[[FrameHeader, bool], bytes | None]


def read_until_miss(headers: Iterable[FrameHeader], read: Read, is_hit: bool) -> Iterator[Frame]:
    """Yield (header, payload) for each KV block in `headers`, until `read` returns None for one.

    `is_hit` is passed to `read`, and says whether to count each read as a cache hit.
    """
    for header in headers:
        if (payload := read(header, is_hit)) is None:
            return
        yield header, payload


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

    Workers, store nodes and the vision service subclass it. The constructor's `read` returns an item's bytes,
    or None on a miss. `is_in_memory` says whether `read` is quick enough for the event loop. If it is False
    for any item of a `Fetch`, all of that call's items are read on a thread.
    """

    def __init__(self, transport: Transport, read: Read, is_in_memory: Callable[[FrameHeader], bool]) -> None:
        self.bytes_sent = 0
        self._transport = transport
        self._read = read
        self._is_in_memory = is_in_memory

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the KvStore methods that this object has on `server`.

        This replaces the generated function, because the streaming methods write bytes that `wire` has
        already encoded.
        """
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in pb.DESCRIPTOR.services_by_name["KvStore"].methods:
            if serve := getattr(self, method.name, None):
                parse = getattr(pb, method.input_type.name).FromString
                if method.server_streaming:
                    handlers[method.name] = grpc.unary_stream_rpc_method_handler(serve, parse)
                else:
                    write = getattr(pb, method.output_type.name).SerializeToString
                    handlers[method.name] = grpc.unary_unary_rpc_method_handler(serve, parse, write)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])

    async def Fetch(self, request: pb.FetchRequest, context: RpcContext) -> None:
        try:
            headers = [FrameHeader.named(name) for name in request.names]
        except ValueError as error:
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        frames = read_until_miss(headers, self._read, not request.is_copy)
        await self._send(frames, all(map(self._is_in_memory, headers)), request.transport, context)

    async def Release(self, request: pb.ReleaseRequest, context: RpcContext) -> pb.ReleaseResponse:
        self._transport.release(request.ticket)
        return pb.ReleaseResponse()

    async def _send(
        self,
        frames: Iterator[Frame],
        are_in_memory: bool,
        asked: str,
        context: RpcContext,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Stream KV blocks to the gRPC caller, over the transport named `asked` if possible.

        Unless `are_in_memory`, `frames` is read on a thread. `on_progress` is called after each message.
        """

        async def write(message: bytes, size: int) -> None:
            await context.write(message)
            self.bytes_sent += size
            on_progress()

        async with contextlib.aclosing(_read_chunks(frames, are_in_memory)) as chunks:
            await self._transport.send(chunks, write, asked)


async def _read_chunks(frames: Iterator[Frame], are_in_memory: bool) -> AsyncGenerator[TransferChunk, None]:
    """Read KV blocks from `frames`, and yield them packed into chunks of one gRPC message each.

    Blocks on a disk or a device are read by a thread, one chunk ahead. With `are_in_memory` they are read on
    the event loop, because a thread would cost more than the copy.
    """
    chunks = pack(frames)
    if are_in_memory:
        for chunk in chunks:
            yield chunk
        return
    coming = asyncio.create_task(asyncio.to_thread(next, chunks, None))
    try:
        while ready := await coming:
            coming = asyncio.create_task(asyncio.to_thread(next, chunks, None))
            yield ready
    finally:
        discard(coming)
