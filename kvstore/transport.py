"""Defines how the bytes of a transfer chunk get from one process to another.

The calls around them are always gRPC.
"""

from collections.abc import AsyncIterator, Awaitable, Callable

from daybreak.v1.kvstore_pb2 import PullResponse
from kvstore import wire
from kvstore.frame import Payload
from kvstore.wire import Piece, TransferChunk

# Writes an encoded message to the stream. The second argument is the payload bytes that it stands for.
Write = Callable[[bytes, int], Awaitable[None]]


class Transport:
    """Carries a chunk's bytes inside the gRPC messages.

    Every service supports this, so other transports subclass it and fall back on it.
    """

    def preferred_for(self, address: str) -> str:
        """Return the name of the transport to request from the peer at `address`. Empty means plain gRPC."""
        return ""

    async def send(self, chunks: AsyncIterator[TransferChunk], write: Write, asked: str) -> None:
        """Write a message for each chunk.

        `asked` is the name of the transport that the receiver requested.
        """
        async for chunk in chunks:
            await write(*encode_inline(chunk))

    async def receive(self, address: str, message: PullResponse, data: Payload) -> TransferChunk:
        """Return the chunk that a peer's message carries in `data`, or that the message points to."""
        chunk, rest = TransferChunk(), memoryview(data)
        for piece in message.pieces:
            chunk.append(Piece(piece.header, rest[: piece.size]))
            rest = rest[piece.size :]
        return chunk

    def release(self, ticket: int) -> None:
        """Free the send buffer with this ticket, which the peer has read. Plain gRPC has no such buffers."""


def describe_chunk(chunk: TransferChunk) -> tuple[PullResponse, int]:
    """Return a message that lists a chunk's pieces without their data, and the total size of that data."""
    message = PullResponse()
    for piece in chunk:
        message.pieces.add(header=piece.header, size=len(piece.data))
    return message, sum(len(piece.data) for piece in chunk)


def encode_inline(chunk: TransferChunk) -> tuple[bytes, int]:
    """Return an encoded message that carries a chunk's data, and the size of that data."""
    message, size = describe_chunk(chunk)
    return wire.encode(message, [piece.data for piece in chunk]), size
