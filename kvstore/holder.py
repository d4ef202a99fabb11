"""The sending end of a fetch, for any service that holds frames: a worker, a store node, or vision."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreServicer
from kvstore.frame import Frame, Label
from kvstore.transfer import pack
from kvstore.transport import Message, Transport

Context = grpc.aio.ServicerContext[Any, Any]
# From any thread: a frame's payload, if it is held. The flag says that it serves a request, as a hit.
Read = Callable[[Label, bool], bytes | None]


def until_gone(labels: Iterable[Label], read: Read, is_hit: bool) -> Iterator[Frame]:
    for label in labels:
        if (payload := read(label, is_hit)) is None:
            return
        yield label, payload


class Holder(KvStoreServicer):
    """A kind of service overrides the calls that are its own."""

    def __init__(self, transport: Transport, read: Read) -> None:
        self.bytes_sent = 0
        self._transport = transport
        self._read = read

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:  # type: ignore[override]
        try:
            labels = [Label.named(name) for name in request.names]
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        frames = until_gone(labels, self._read, not request.is_copy)
        await self._send(frames, pb.FetchResponse, request.transport, context)

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        self._transport.release(request.ticket)
        return pb.ReleaseResponse()

    async def AwaitOffer(self, request: pb.AwaitOfferRequest, context: Context) -> pb.AwaitOfferResponse:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "it is no worker")

    async def Pull(self, request: pb.PullRequest, context: Context) -> None:  # type: ignore[override]
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "it is no worker")

    async def Keep(self, request: pb.KeepRequest, context: Context) -> pb.KeepResponse:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "it is no store node")

    async def _send(
        self,
        frames: Iterator[Frame],
        new_message: type[Message],
        asked: str,
        context: Context,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        async def write(message: Message, size: int) -> None:
            await context.write(message)
            self.bytes_sent += size
            on_progress()

        await self._transport.send(pack(frames), new_message, write, asked)
