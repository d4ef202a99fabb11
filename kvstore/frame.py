"""Defines the frame, the checksummed format in which a KV block or other cached item is sent or stored.

A frame is a 56-byte little-endian header, followed by the payload:

    4   "DBKV"
    2   version
    2   kind: 1 for a block, 2 for a checkpoint of recurrent state, 3 for an image's embeddings
    32  key
    8   payload size
    8   XXH3-64 of the fields above and the payload

`daybreak_engine.kv_cache.pools` defines the payloads of blocks and state checkpoints.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum

from xxhash import xxh3_64

from kvstore.keys import KEY_BYTES

VERSION = 1
_MAGIC = b"DBKV"
_FIELDS = struct.Struct("<4sHH32sQ")  # Magic, version, kind, key, payload bytes.
_CHECKSUM = struct.Struct("<Q")  # Covers the fields and the payload.
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size

Payload = bytes | memoryview


class FrameKind(IntEnum):
    """Lists the kinds of cached item: a KV block, a recurrent state checkpoint, or image embeddings."""

    BLOCK = 1  # A full KV block, or the partial block that ends a KV transfer.
    STATE_CHECKPOINT = 2  # A checkpoint of one request's recurrent state.
    EMBEDDINGS = 3  # The embeddings of one image.

    def of(self, key: bytes) -> bytes:
        """Return the name of the cached item of this kind whose hash is `key`: the kind's byte, then `key`.

        The Redis index and the cache tiers identify items by this name.
        """
        return bytes([self]) + key


class FrameError(Exception):
    """Signals that a received or stored KV block is damaged, or is not the one that was asked for.

    Callers treat it as a cache miss.
    """


@dataclass(frozen=True)
class FrameHeader:
    """Identifies a cached item, such as a KV block, by its kind, hash and size.

    It also encodes and checks the checksummed header that precedes the item on the network and on disk. A
    receiver builds the `FrameHeader` that it expects, and rejects data whose header differs. A `size` of None
    accepts a payload of any size.
    """

    kind: FrameKind
    key: bytes
    # None accepts any size, as for the embeddings of an image that has not been decoded.
    size: int | None = None

    @classmethod
    def named(cls, name: bytes, size: int | None = None) -> "FrameHeader":
        """Build a header from a cached item's name: one byte for its kind, followed by its hash.

        `size` is the payload's expected size, and None accepts any. Raises ValueError if `name` is malformed.
        """
        if len(name) != 1 + KEY_BYTES:
            raise ValueError("a name is a kind and a key")
        return cls(FrameKind(name[0]), name[1:], size)

    @property
    def name(self) -> bytes:
        return self.kind.of(self.key)

    def encode(self, payload: Payload) -> bytes:
        """Return the header bytes, with their checksum, that go before `payload`.

        The two are not joined, to spare a copy.
        """
        fields = _FIELDS.pack(_MAGIC, VERSION, self.kind, self.key, len(payload))
        checksum = xxh3_64(fields)
        checksum.update(payload)
        return fields + _CHECKSUM.pack(checksum.intdigest())

    def payload_size(self, raw_header: bytes) -> int:
        """Parse received header bytes, and return the size of the payload that follows them.

        Raises FrameError if their version, kind, key or size is not what this header expects.
        """
        if len(raw_header) == HEADER_BYTES:
            *fields, size = _FIELDS.unpack_from(raw_header)
            if fields == [_MAGIC, VERSION, self.kind, self.key] and self.size in (None, size):
                return int(size)
        raise FrameError(f"a frame is not the expected {self.kind.name.lower()} of version {VERSION}")

    def check(self, raw_header: bytes, payload: Payload) -> None:
        """Raise FrameError unless received data matches this header and has a valid checksum."""
        check = FrameCheck(self, raw_header)
        check.update(payload)
        check.finish()


class FrameCheck:
    """Verifies a received frame against the `expected` header, piece by piece as its payload arrives.

    The constructor raises FrameError if `raw_header` is not the expected one.
    """

    def __init__(self, expected: FrameHeader, raw_header: bytes) -> None:
        self.size, self.seen = expected.payload_size(raw_header), 0  # The payload's bytes.
        self._kind, self._claimed = expected.kind, raw_header[_FIELDS.size :]
        self._checksum = xxh3_64(raw_header[: _FIELDS.size])

    def update(self, piece: Payload) -> None:
        self._checksum.update(piece)
        self.seen += len(piece)

    def finish(self) -> None:
        """Raise FrameError unless the pieces so far are the whole payload, and intact."""
        if self.seen != self.size or self._claimed != _CHECKSUM.pack(self._checksum.intdigest()):
            raise FrameError(f"a {self._kind.name.lower()} does not match its checksum")


Frame = tuple[FrameHeader, Payload]
