"""Encrypts journals, so that access to Redis is not enough to read a prompt or to forge a reply."""

import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

NONCE_BYTES, TAG_BYTES = 12, 16


class JournalCipher:
    """Encrypts one journal's items with AES-GCM, under a key derived from the mesh token.

    The journal's Redis key and an item's position are authenticated too, so no item can be moved to
    another place or to another tenant's journal.
    """

    def __init__(self, mesh_token: str, redis_key: str) -> None:
        key = HKDF(SHA256(), length=32, salt=None, info=redis_key.encode()).derive(mesh_token.encode())
        self._aes = AESGCM(key)

    def encrypt(self, position: int, item: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, item, position.to_bytes(8))

    def decrypt(self, position: int, stored: bytes) -> bytes:
        """Return the item. Raises InvalidTag or ValueError unless `encrypt` made it for this position."""
        return self._aes.decrypt(stored[:NONCE_BYTES], stored[NONCE_BYTES:], position.to_bytes(8))
