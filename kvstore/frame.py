"""The frame in which state travels and lies on disk: a fixed header, then the runner's bytes."""

import struct
from dataclasses import dataclass
from enum import IntEnum

from xxhash import xxh3_64

from kvstore.keys import KEY_BYTES

VERSION = 1
_MAGIC = b"DBKV"
_FIELDS = struct.Struct("<4sHH32sQ")  # Magic, version, kind, key, payload bytes.
_CHECKSUM = struct.Struct("<Q")  # Of the fields and the payload.
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size

Payload = bytes | memoryview


class Kind(IntEnum):
    BLOCK = 1  # Paged state: a full block, or the partial one of a hand-over.
    SNAPSHOT = 2  # One slot.
    EMBEDDINGS = 3  # One image's.

    def of(self, key: bytes) -> bytes:
        """The name under which indexes and tiers know it."""
        return bytes([self]) + key


class FrameError(Exception):
    """What arrived is damaged, or is not what was asked for. It counts as a miss."""


@dataclass(frozen=True)
class Label:
    """What a frame holds. A reader knows this beforehand, and trusts no header."""

    kind: Kind
    key: bytes
    size: int | None = None  # None if any size will do, as for an image that has not been decoded.

    @classmethod
    def named(cls, name: bytes, size: int | None = None) -> "Label":
        """ValueError if `name` is none."""
        if len(name) != 1 + KEY_BYTES:
            raise ValueError("a name is a kind and a key")
        return cls(Kind(name[0]), name[1:], size)

    @property
    def name(self) -> bytes:
        return self.kind.of(self.key)

    def seal(self, payload: Payload) -> bytes:
        """The header that goes before `payload`. The two are kept apart to spare a copy."""
        fields = _FIELDS.pack(_MAGIC, VERSION, self.kind, self.key, len(payload))
        checksum = xxh3_64(fields)
        checksum.update(payload)
        return fields + _CHECKSUM.pack(checksum.intdigest())

    def payload_size(self, header: bytes) -> int:
        if len(header) == HEADER_BYTES:
            *fields, size = _FIELDS.unpack_from(header)
            if fields == [_MAGIC, VERSION, self.kind, self.key] and self.size in (None, size):
                return int(size)
        raise FrameError(f"a frame is not the expected {self.kind.name.lower()} of version {VERSION}")

    def check(self, header: bytes, payload: Payload) -> None:
        if self.payload_size(header) != len(payload) or header != self.seal(payload):
            raise FrameError(f"a {self.kind.name.lower()} does not match its checksum")


Frame = tuple[Label, Payload]
