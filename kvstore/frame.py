"""The frame in which state leaves a worker: a fixed header, then the runner's bytes."""

import struct
from dataclasses import dataclass
from enum import IntEnum

from xxhash import xxh3_64

VERSION = 1
_MAGIC = b"DBKV"
_FIELDS = struct.Struct("<4sHH32sQ")  # Magic, version, kind, key, payload bytes.
_CHECKSUM = struct.Struct("<Q")  # Of the fields and the payload.


class Kind(IntEnum):
    BLOCK = 1  # Paged state: a full block, or the partial one of a hand-over.
    SNAPSHOT = 2  # One slot.


class FrameError(Exception):
    """What arrived is damaged, or is not what was asked for. It counts as a miss."""


@dataclass(frozen=True)
class Label:
    """What a frame holds. A reader always knows this beforehand, and trusts no header."""

    kind: Kind
    key: bytes
    size: int

    def seal(self, payload: bytes | memoryview) -> bytes:
        """The header that goes before `payload`. The two are kept apart to spare a copy."""
        fields = self._fields()
        checksum = xxh3_64(fields)
        checksum.update(payload)
        return fields + _CHECKSUM.pack(checksum.intdigest())

    def check(self, header: bytes, payload: bytes | memoryview) -> None:
        if not header.startswith(self._fields()) or len(payload) != self.size:
            raise FrameError(f"a frame is not the expected {self.kind.name.lower()} of version {VERSION}")
        if header != self.seal(payload):
            raise FrameError(f"a {self.kind.name.lower()} does not match its checksum")

    def _fields(self) -> bytes:
        return _FIELDS.pack(_MAGIC, VERSION, self.kind, self.key, self.size)
