"""Packs KV blocks (frames) into chunks, and encodes those as the gRPC messages of `Fetch` and `Pull`.

A chunk is one message of about a megabyte. Small frames share a chunk, and large ones are cut into pieces of
at most 2 MiB.

A message's data is kept out of the protobuf library, which would copy it three times on the way out and twice
on the way in, and so halve the rate. That one field is written and read here. The bytes are still a valid
`FetchResponse` or `PullResponse`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import Frame, FrameError, FrameHeader, Payload

PIECE_BYTES = 2 << 20
_TARGET_CHUNK_BYTES = 1 << 20
MAX_CHUNK_BYTES = _TARGET_CHUNK_BYTES + PIECE_BYTES

SERVICE = pb.DESCRIPTOR.services_by_name["KvStore"].full_name
_DATA_TAG = pb.PullResponse.DATA_FIELD_NUMBER << 3 | 2  # Protobuf's tag for a length-delimited field.


class Piece(NamedTuple):
    """Holds the bytes of one KV block, or a slice of a large one, within a gRPC message."""

    header: bytes  # The encoded frame header in a frame's first piece, and empty in the others.
    data: Payload


TransferChunk = list[Piece]


def pack(frames: Iterable[Frame]) -> Iterator[TransferChunk]:
    """Group KV blocks into chunks of about 1 MiB, one per gRPC message, splitting large blocks.

    `frames` yields (header, payload) pairs, and is read no further ahead than one chunk. A chunk ends once it
    has 1 MiB, so it can reach `MAX_CHUNK_BYTES` (3 MiB).
    """
    chunk, size = TransferChunk(), 0
    for header, payload in frames:
        raw_header = header.encode(payload)
        for start in range(0, max(len(payload), 1), PIECE_BYTES):
            chunk.append(
                Piece(b"" if start else raw_header, memoryview(payload)[start : start + PIECE_BYTES])
            )
            size += len(chunk[-1].data)
            if size >= _TARGET_CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


class FrameAssembler:
    """Reassembles KV blocks from received pieces, and verifies each block's header and checksum."""

    def __init__(self, expected: Iterable[FrameHeader]) -> None:
        self._expected = iter(expected)
        self._header = next(self._expected, None)
        self._pieces: TransferChunk = []
        self._missing = 0

    @property
    def complete(self) -> bool:
        """Whether every expected KV block has arrived."""
        return self._header is None

    def feed(self, pieces: Iterable[Piece]) -> Iterator[Frame]:
        """Consume received pieces, and yield (header, payload) for each KV block that they complete.

        Raises FrameError if a block is damaged or is not the expected one.
        """
        for piece in pieces:
            header = self._header
            if header is None:
                raise FrameError("more frames arrived than were asked for")
            if not self._pieces:
                self._missing = header.payload_size(piece.header)
            self._pieces.append(piece)
            self._missing -= len(piece.data)
            if self._missing <= 0:
                parts = [part.data for part in self._pieces]
                payload = parts[0] if len(parts) == 1 else b"".join(parts)
                header.check(self._pieces[0].header, payload)
                self._header, self._pieces = next(self._expected, None), []
                yield header, payload


def encode(message: pb.PullResponse, data: Sequence[Payload] = ()) -> bytes:
    """Serialize `message` with the concatenation of `data` as its `data` field, copying the data once.

    That field is written first, where `decode` expects it.
    """
    start, length = bytearray([_DATA_TAG]), sum(map(len, data))
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return b"".join([start, *data, message.SerializeToString()])


def decode(wire: bytes) -> tuple[pb.PullResponse, memoryview]:
    """Parse what `encode` made. Return the message without its data, and a view of the data."""
    start, length = 1, 0
    for shift, byte in enumerate(wire[1:6]):
        start, length = start + 1, length | (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            break
    return pb.PullResponse.FromString(wire[start + length :]), memoryview(wire)[start : start + length]


def call(
    channel: grpc.aio.Channel, request: pb.FetchRequest | pb.PullRequest
) -> "grpc.aio.UnaryStreamCall[bytes, bytes]":
    """Start a streaming `Fetch` or `Pull` call for KV blocks, whichever matches the type of `request`.

    The responses are raw bytes, which `decode` parses.
    """
    method = "Fetch" if isinstance(request, pb.FetchRequest) else "Pull"
    start: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/{method}")
    return start(request.SerializeToString())
