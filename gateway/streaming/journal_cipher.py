"""Encrypts the streams saved in Redis, so that access to Redis cannot reveal a prompt or forge a reply."""

import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

NONCE_BYTES, TAG_BYTES = 12, 16


class JournalCipher:
    """Encrypts the items of one resumable stream's Redis list with AES-GCM.

    The encryption key is derived from the mesh token, the secret that all services share. The list's Redis
    key and an item's position are authenticated too, so no item can be moved to another position or to
    another tenant's stream.
    """

    def __init__(self, mesh_token: str, redis_key: str) -> None:
        key = HKDF(SHA256(), length=32, salt=None, info=redis_key.encode()).derive(mesh_token.encode())
        self._aes = AESGCM(key)

    def encrypt(self, position: int, item: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, item, position.to_bytes(8))

    def decrypt(self, position: int, stored: bytes) -> bytes:
        """Return the plaintext of the item that is stored at this position of the Redis list.

        Raises InvalidTag or ValueError unless `encrypt` made the item for the same stream and position.
        """
        return self._aes.decrypt(stored[:NONCE_BYTES], stored[NONCE_BYTES:], position.to_bytes(8))
