"""Packs KV blocks (frames) into chunks, and encodes those as the gRPC messages of `Fetch`.

A chunk is one message of about a megabyte. Small frames share a chunk, and large ones are cut into pieces of
at most 2 MiB.

A message's data is kept out of the protobuf library, which would copy it three times on the way out and twice
on the way in, and so halve the rate. That one field is written and read here. The bytes are still a valid
`FetchResponse`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import grpc
import numpy as np

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import Frame, FrameCheck, FrameError, FrameHeader, Payload

PIECE_BYTES = 2 << 20
_TARGET_CHUNK_BYTES = 1 << 20
MAX_CHUNK_BYTES = _TARGET_CHUNK_BYTES + PIECE_BYTES
MAX_FRAME_BYTES = 1 << 33  # Guards the allocation for a frame whose size only its sender knows.
# Up to this many bytes are copied on the event loop, because a thread would cost more than the copy.
INLINE_BYTES = 256 << 10

SERVICE = pb.DESCRIPTOR.services_by_name["KvStore"].full_name
_DATA_TAG = pb.FetchResponse.DATA_FIELD_NUMBER << 3 | 2  # Protobuf's tag for a length-delimited field.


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
        self._check: FrameCheck | None = None  # That of the frame which has begun to arrive.
        self._joined = memoryview(b"")  # Collects that frame, if it comes in several pieces.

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
            check = self._check = self._check or FrameCheck(header, piece.header)
            start, payload = check.seen, piece.data
            check.update(payload)
            # A large frame is checked and joined piece by piece, so that nothing else has to wait long.
            if check.seen <= check.size and len(payload) < check.size:
                if check.size > MAX_FRAME_BYTES:
                    raise FrameError("a frame is too large")
                if not start:
                    self._joined = np.empty(check.size, np.uint8).data
                self._joined[start : check.seen] = payload
                payload = self._joined
            if check.seen >= check.size:
                check.finish()
                self._header, self._check, self._joined = next(self._expected, None), None, memoryview(b"")
                yield header, payload


def encode(message: pb.FetchResponse, data: Sequence[Payload] = ()) -> bytes:
    """Serialize `message` with the concatenation of `data` as its `data` field, copying the data once.

    That field is written first, where `decode` expects it.
    """
    start, length = bytearray([_DATA_TAG]), sum(map(len, data))
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return b"".join([start, *data, message.SerializeToString()])


def decode(wire: bytes) -> tuple[pb.FetchResponse, memoryview]:
    """Parse what `encode` made. Return the message without its data, and a view of the data."""
    start, length = 1, 0
    for shift, byte in enumerate(wire[1:6]):
        start, length = start + 1, length | (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            break
    return pb.FetchResponse.FromString(wire[start + length :]), memoryview(wire)[start : start + length]


def call(channel: grpc.aio.Channel, request: pb.FetchRequest) -> "grpc.aio.UnaryStreamCall[bytes, bytes]":
    """Start a `Fetch` call whose responses are raw bytes, which `decode` parses."""
    start: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/Fetch")
    return start(request.SerializeToString())
