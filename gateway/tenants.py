"""Whose key a request carries, and on what terms that tenant is served."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from mesh.errors import SetupError
from mesh.key_file import DEFAULT_TENANT, VERSION, KeyFile, Terms, hash_key, parse_key_file
from mesh.settings import Settings
from mesh.text_file import read_text

logger = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0
KEY_REFUSAL = "The API key is missing or wrong. Send one of the server's as `Authorization: Bearer KEY`."


@dataclass(frozen=True)
class Tenant:
    name: str
    terms: Terms


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    is_admin: bool


class Keyring:
    """The key file is looked at when a request comes, at most once a second."""

    def __init__(self, settings: Settings) -> None:
        self.is_open = not settings.api_key and not settings.api_keys_file
        self._path = settings.api_keys_file
        self._admin_keys = [key.encode() for key in (settings.api_key, settings.launcher_key) if key]
        self._stamp: tuple[int, ...] = ()
        self._checked_at = time.monotonic()
        self._adopt(self._read(self._path) if self._path else KeyFile(version=VERSION))

    def identify(self, authorization: bytes) -> Caller | None:
        if self.is_open:
            return self._operator
        if self._path and time.monotonic() - self._checked_at > RELOAD_SECONDS:
            self._reload(self._path)
        scheme, _, key = authorization.partition(b" ")
        # The look-up's time depends only on the digest, which tells nothing of any key.
        return self._callers.get(hash_key(key.strip())) if scheme.lower() == b"bearer" else None

    def _read(self, path: Path) -> KeyFile:
        self._stamp = _stamp(path)
        file = parse_key_file(read_text(path, "--api-keys-file"), path)
        for name in file.tenants.keys() - {DEFAULT_TENANT, *(key.tenant for key in file.keys)}:
            logger.warning("In %s, no key belongs to the tenant %s. Check its spelling.", path, name)
        return file

    def _reload(self, path: Path) -> None:
        self._checked_at = time.monotonic()
        if _stamp(path) != self._stamp:
            try:
                self._adopt(self._read(path))
                logger.info("Read %s again.", path)
            except SetupError as error:
                logger.warning("%s Until then, the keys stay as they were.", error)

    def _adopt(self, file: KeyFile) -> None:
        usual = Terms.model_validate({} if self._path else {"resumable_bytes_per_minute": None})

        def tenant(name: str) -> Tenant:
            return Tenant(name, file.tenants.get(name, usual))

        self._operator = Caller(tenant(DEFAULT_TENANT), is_admin=True)
        self._callers = {key.sha256: Caller(tenant(key.tenant), key.admin) for key in file.keys}
        self._callers |= {hash_key(key): self._operator for key in self._admin_keys}
        self.has_several_tenants = any(key.tenant != DEFAULT_TENANT for key in file.keys)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
