"""Defines the interface for moving KV data between processes, and its default gRPC implementation.

Another transport changes only how the data moves. Requests and metadata always use gRPC.
"""

from collections.abc import AsyncIterator, Awaitable, Callable

from daybreak.v1.kvstore_pb2 import FetchResponse
from kvstore import wire
from kvstore.frame import Payload
from kvstore.wire import Piece, TransferChunk

# After a faster way to a peer has failed, plain gRPC to the peer's own port is used for this long.
FALLBACK_SECONDS = 60.0

# Writes an encoded message to the stream. The second argument is the payload bytes that it stands for.
Write = Callable[[bytes, int], Awaitable[None]]


class Transport:
    """Moves KV data between services by putting it inside the gRPC messages.

    Every service supports this transport, so other transports subclass it and fall back on it.
    """

    def preferred_for(self, address: str) -> str:
        """Return the name of the transport to request from the peer at `address`. Empty means plain gRPC."""
        return ""

    async def send(self, chunks: AsyncIterator[TransferChunk], write: Write, asked: str) -> None:
        """Send each chunk of KV data as one gRPC message, by calling `write(message, data_size)`.

        `asked` is the name of the transport that the receiver requested. Only subclasses use it.
        """
        async for chunk in chunks:
            await write(*encode_inline(chunk))

    async def receive(self, address: str, message: FetchResponse, data: Payload) -> TransferChunk:
        """Return the chunk of KV data that `message`, from the peer at `address`, describes.

        Over gRPC the bytes are in `data`. Another transport may read them from the peer's memory instead.
        """
        chunk, rest = TransferChunk(), memoryview(data)
        for piece in message.pieces:
            chunk.append(Piece(piece.header, rest[: piece.size]))
            rest = rest[piece.size :]
        return chunk

    def release(self, ticket: int) -> None:
        """Free the send buffer with the id `ticket`, which the peer has read. Plain gRPC has no buffers."""


def describe_chunk(chunk: TransferChunk) -> tuple[FetchResponse, int]:
    """Build the metadata message for a chunk of KV data: the header and size of each piece.

    Return the message, which carries no data, and the total size of the data in bytes.
    """
    message = FetchResponse()
    for piece in chunk:
        message.pieces.add(header=piece.header, size=len(piece.data))
    return message, sum(len(piece.data) for piece in chunk)


def encode_inline(chunk: TransferChunk) -> tuple[bytes, int]:
    """Serialize a chunk of KV data as one gRPC message. Return the message and the data's size in bytes."""
    message, size = describe_chunk(chunk)
    return wire.encode(message, [piece.data for piece in chunk]), size
