"""How a parcel's bytes get from one process to another. The calls around them are always gRPC."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from daybreak.v1.kvstore_pb2 import FetchResponse, PullResponse
from kvstore.transfer import Parcel, Piece
from mesh.node import Node
from mesh.settings import Settings
from mesh.tasks import discard

Message = TypeVar("Message", PullResponse, FetchResponse)


class Transport:
    """Puts the bytes in the messages themselves. Every service can, so other transports fall back on it."""

    def asked_of(self, address: str) -> str:
        """What a request to that peer says about how it would like its bytes."""
        return ""

    async def send(
        self,
        parcels: Iterator[Parcel],
        new_message: type[Message],
        write: Callable[[Message, int], Awaitable[None]],
        asked: str,
    ) -> None:
        """`write` gets each message and its bytes of payload. `parcels` may block, so a thread reads it."""

        def prepare() -> asyncio.Future[tuple[Message, int] | None]:
            return asyncio.get_running_loop().run_in_executor(
                None, lambda: inline(parcel, new_message) if (parcel := next(parcels, None)) else None
            )

        coming = prepare()
        try:
            while ready := await coming:
                coming = prepare()
                await write(*ready)
        finally:
            discard(coming)

    async def receive(self, address: str, message: PullResponse | FetchResponse) -> Parcel:
        """The parcel that the peer's message holds, or points to."""
        return [Piece(piece.header, piece.data) for piece in message.pieces]

    def release(self, ticket: int) -> None:
        """A peer has read a parcel that a message pointed to."""


def inline(parcel: Parcel, new_message: type[Message]) -> tuple[Message, int]:
    message = new_message()
    for piece in parcel:
        message.pieces.add(header=piece.header, data=piece.data)
    return message, sum(len(piece.data) for piece in parcel)


def open_transport(settings: Settings, node: Node) -> Transport:
    if settings.kv_transport == "grpc":
        return Transport()
    from kvstore.mooncake import MooncakeTransport  # It builds on this module.

    return MooncakeTransport(settings, node)
