"""Frames as parcels of about a megabyte: small ones travel together, and large ones in pieces."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvstore.frame import Frame, FrameError, Label, Payload

PIECE_BYTES = 2 << 20
_FULL_PARCEL_BYTES = 1 << 20
MOST_PARCEL_BYTES = _FULL_PARCEL_BYTES + PIECE_BYTES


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
