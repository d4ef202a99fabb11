"""Computes the keys of KV blocks as a SHA-256 chain, so that one key names a block and its whole prefix.

Integers are little-endian, and `sized(x)` is the length of `x` in 32 bits, followed by `x`:

    root   = SHA-256("daybreak block key 1" | sized(fingerprint) | sized(tenant) | salt)
    key[i] = SHA-256(key[i - 1] or root | sized(the block's tokens as int32) | images)
    images = for each image that starts in the block: sized(digest) | offset u32 | length u32
    salt   = sized(SHA-256(the request's cache_salt)), or nothing if it has none

A checkpoint of recurrent state has the key of the block after which it was taken. The partial block that
ends a KV transfer is hashed like a full block, even if it has no tokens. `fingerprint` identifies the model's
weights and numerics. An image's embeddings have the key:

    SHA-256("daybreak embeddings key 1" | sized(fingerprint) | sized(tenant) | sized(digest) | salt)
"""

import copy
import struct
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 32
KEY_BYTES = 32
_DOMAIN = b"daybreak block key 1"
_EMBEDDINGS_DOMAIN = b"daybreak embeddings key 1"


@dataclass(frozen=True)
class ImageSpan:
    """Locates the tokens that stand for one image in a prompt.

    Those tokens are the same for all images, so block keys include the image's digest.
    """

    digest: bytes
    offset: int
    length: int


def _sized(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def _root_key(domain: bytes, *fields: bytes, cache_salt: bytes) -> bytes:
    """Return the SHA-256 of `domain`, the fields and any `cache_salt`, as the basis of a cache key.

    Each field is prefixed with its length, so different lists of fields never give the same input.
    """
    return sha256(domain + b"".join(map(_sized, (*fields, cache_salt) if cache_salt else fields))).digest()


def salt_digest(cache_salt: str) -> bytes:
    """Return the SHA-256 of a request's `cache_salt`, or b"" if the salt is empty.

    Services pass this digest around, and mix it into KV block hashes.
    """
    return sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""


def embeddings_key(fingerprint: bytes, tenant: str, digest: bytes, cache_salt: bytes = b"") -> bytes:
    """Return the cache key of an image's embeddings in the shared KV store.

    `digest` is the image's hash, and `fingerprint` identifies the vision encoder's weights and numerics.
    `cache_salt` is the result of `salt_digest`, and is empty for a request without a salt.
    """
    return _root_key(_EMBEDDINGS_DOMAIN, fingerprint, tenant.encode(), digest, cache_salt=cache_salt)


class KeyChain:
    """Computes and holds the prefix-caching hashes (keys) of one token sequence's full KV blocks.

    The list `keys` starts empty and only grows, through `extend`, so any thread may read it. The keys also
    depend on the model's `fingerprint`, the tenant, the prompt's images, and `cache_salt`, which is the
    result of `salt_digest`.
    """

    def __init__(
        self, fingerprint: bytes, tenant: str, images: Iterable[ImageSpan] = (), cache_salt: bytes = b""
    ) -> None:
        self.keys: list[bytes] = []
        self._root = _root_key(_DOMAIN, fingerprint, tenant.encode(), cache_salt=cache_salt)
        # An image is hashed into the block in which it starts. Later keys inherit it through the chain.
        self._images: dict[int, bytes] = {}
        for image in images:
            block = image.offset // BLOCK_TOKENS
            record = _sized(image.digest) + struct.pack("<II", image.offset, image.length)
            self._images[block] = self._images.get(block, b"") + record

    def extend(self, tokens: NDArray[np.int32]) -> None:
        """Hash each full block of `tokens`, the whole sequence so far, that has not been hashed yet."""
        for block in range(len(self.keys), len(tokens) // BLOCK_TOKENS):
            self.keys.append(self._hash(block, tokens))

    def fork(self) -> "KeyChain":
        """Return a chain that shares the keys so far and grows independently."""
        forked = copy.copy(self)
        forked.keys = self.keys.copy()
        return forked

    def tail_key(self, tokens: NDArray[np.int32]) -> bytes:
        """Return the hash of the partial block at the end of `tokens`, which may be empty.

        Call `extend` with the same tokens first. A KV transfer sends the state after its last full block
        under this hash. It never equals a full block's.
        """
        return self._hash(len(tokens) // BLOCK_TOKENS, tokens)

    def shared_blocks(self, other: "KeyChain") -> int:
        """Return the length, in blocks, of the prefix that the two chains have in common."""
        blocks = range(min(len(self.keys), len(other.keys)))
        return bisect_left(blocks, True, key=lambda block: self.keys[block] != other.keys[block])

    def _hash(self, block: int, tokens: NDArray[np.int32]) -> bytes:
        parent = self.keys[block - 1] if block else self._root
        own = tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS].astype("<i4", copy=False)
        return sha256(parent + _sized(own.tobytes()) + self._images.get(block, b"")).digest()
