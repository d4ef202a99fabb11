"""The messages of Fetch and Pull as bytes, with their data kept out of the protobuf library.

It would copy the data three times on the way out and twice on the way in, which halves the rate. So that
one field is written and read here. The bytes are still a valid message of either type.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import Frame, FrameError, Label, Payload

PIECE_BYTES = 2 << 20
_FULL_PARCEL_BYTES = 1 << 20
MOST_PARCEL_BYTES = _FULL_PARCEL_BYTES + PIECE_BYTES

SERVICE = pb.DESCRIPTOR.services_by_name["KvStore"].full_name
_DATA_TAG = pb.PullResponse.DATA_FIELD_NUMBER << 3 | 2  # A field that has a length.


class Piece(NamedTuple):
    header: bytes  # Only in a frame's first piece.
    data: Payload


Parcel = list[Piece]


def pack(frames: Iterable[Frame]) -> Iterator[Parcel]:
    """`frames` is read no further ahead than one parcel."""
    parcel, size = Parcel(), 0
    for label, payload in frames:
        header = label.seal(payload)
        for start in range(0, max(len(payload), 1), PIECE_BYTES):
            parcel.append(Piece(b"" if start else header, memoryview(payload)[start : start + PIECE_BYTES]))
            size += len(parcel[-1].data)
            if size >= _FULL_PARCEL_BYTES:
                yield parcel
                parcel, size = [], 0
    if parcel:
        yield parcel


class Unpacker:
    """Puts the expected frames together again, and lets only intact ones through."""

    def __init__(self, expected: Iterable[Label]) -> None:
        self._expected = iter(expected)
        self._label = next(self._expected, None)
        self._pieces: Parcel = []
        self._missing = 0

    @property
    def complete(self) -> bool:
        return self._label is None

    def feed(self, pieces: Iterable[Piece]) -> Iterator[Frame]:
        for piece in pieces:
            label = self._label
            if label is None:
                raise FrameError("more frames arrived than were asked for")
            if not self._pieces:
                self._missing = label.payload_size(piece.header)
            self._pieces.append(piece)
            self._missing -= len(piece.data)
            if self._missing <= 0:
                parts = [part.data for part in self._pieces]
                payload = parts[0] if len(parts) == 1 else b"".join(parts)
                label.check(self._pieces[0].header, payload)
                self._label, self._pieces = next(self._expected, None), []
                yield label, payload


def encode(message: pb.PullResponse, data: Sequence[Payload] = ()) -> bytes:
    start, length = bytearray([_DATA_TAG]), sum(map(len, data))
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return b"".join([start, *data, message.SerializeToString()])


def decode(wire: bytes) -> tuple[pb.PullResponse, memoryview]:
    """Of what `encode` made."""
    start, length = 1, 0
    for shift, byte in enumerate(wire[1:6]):
        start, length = start + 1, length | (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            break
    return pb.PullResponse.FromString(wire[start + length :]), memoryview(wire)[start : start + length]


def call(
    channel: grpc.aio.Channel, request: pb.FetchRequest | pb.PullRequest
) -> "grpc.aio.UnaryStreamCall[bytes, bytes]":
    method = "Fetch" if isinstance(request, pb.FetchRequest) else "Pull"
    start: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/{method}")
    return start(request.SerializeToString())
