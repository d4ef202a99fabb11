"""The sending end of a fetch, for any service that holds frames: a worker, a store node, or vision."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak_core.mesh.rpc import abort
from daybreak_core.tasks import discard
from kvstore import wire
from kvstore.frame import Frame, Label
from kvstore.transport import Transport
from kvstore.wire import Parcel, pack

Context = grpc.aio.ServicerContext[Any, Any]
# From any thread: a frame's payload, if it is held. The flag says that it serves a request, as a hit.
Read = Callable[[Label, bool], bytes | None]


def until_gone(labels: Iterable[Label], read: Read, is_hit: bool) -> Iterator[Frame]:
    for label in labels:
        if (payload := read(label, is_hit)) is None:
            return
        yield label, payload


class Lease:
    """Whoever holds the memory awaits `wait`, and then lets go. The clock starts at the first `renew`."""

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


class Holder:
    """The KvStore service. Workers and store nodes add the calls that are their own."""

    def __init__(self, transport: Transport, read: Read, is_in_memory: Callable[[Label], bool]) -> None:
        self.bytes_sent = 0
        self._transport = transport
        self._read = read
        self._is_in_memory = is_in_memory

    def add_to(self, server: grpc.aio.Server) -> None:
        """In place of the generated function, since streams write their messages as `wire` encodes them."""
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

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        try:
            labels = [Label.named(name) for name in request.names]
        except ValueError as error:
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))
        frames = until_gone(labels, self._read, not request.is_copy)
        await self._send(frames, all(map(self._is_in_memory, labels)), request.transport, context)

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        self._transport.release(request.ticket)
        return pb.ReleaseResponse()

    async def _send(
        self,
        frames: Iterator[Frame],
        are_in_memory: bool,
        asked: str,
        context: Context,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        async def write(message: bytes, size: int) -> None:
            await context.write(message)
            self.bytes_sent += size
            on_progress()

        async with contextlib.aclosing(_parcels(frames, are_in_memory)) as parcels:
            await self._transport.send(parcels, write, asked)


async def _parcels(frames: Iterator[Frame], are_in_memory: bool) -> AsyncGenerator[Parcel, None]:
    """A disk or a device is read by a thread, one parcel ahead. For memory, that costs more than the copy."""
    parcels = pack(frames)
    if are_in_memory:
        for parcel in parcels:
            yield parcel
        return
    coming = asyncio.create_task(asyncio.to_thread(next, parcels, None))
    try:
        while ready := await coming:
            coming = asyncio.create_task(asyncio.to_thread(next, parcels, None))
            yield ready
    finally:
        discard(coming)
