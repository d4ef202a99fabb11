"""How a parcel's bytes get from one process to another. The calls around them are always gRPC."""

from collections.abc import AsyncIterator, Awaitable, Callable

from daybreak.v1.kvstore_pb2 import PullResponse
from kvstore import wire
from kvstore.frame import Payload
from kvstore.wire import Parcel, Piece

# Takes a message as bytes, and how many bytes of payload it stands for.
Write = Callable[[bytes, int], Awaitable[None]]


class Transport:
    """Puts the bytes in the messages themselves. Every service can, so other transports fall back on it."""

    def asked_of(self, address: str) -> str:
        """What a request to that peer says about how it would like its bytes."""
        return ""

    async def send(self, parcels: AsyncIterator[Parcel], write: Write, asked: str) -> None:
        async for parcel in parcels:
            await write(*inline(parcel))

    async def receive(self, address: str, message: PullResponse, data: Payload) -> Parcel:
        """The parcel that came with the peer's message as `data`, or that the message points to."""
        parcel, rest = Parcel(), memoryview(data)
        for piece in message.pieces:
            parcel.append(Piece(piece.header, rest[: piece.size]))
            rest = rest[piece.size :]
        return parcel

    def release(self, ticket: int) -> None:
        """A peer has read a parcel that a message pointed to."""


def listing(parcel: Parcel) -> tuple[PullResponse, int]:
    """A message that names the pieces, and their bytes in all."""
    message = PullResponse()
    for piece in parcel:
        message.pieces.add(header=piece.header, size=len(piece.data))
    return message, sum(len(piece.data) for piece in parcel)


def inline(parcel: Parcel) -> tuple[bytes, int]:
    message, size = listing(parcel)
    return wire.encode(message, [piece.data for piece in parcel]), size
