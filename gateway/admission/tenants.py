"""Authenticates API keys, and maps each key to its tenant, with the tenant's quotas and scheduling weight."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from daybreak_core.errors import SetupError
from daybreak_core.key_file import (
    DEFAULT_TENANT,
    VERSION,
    KeyFile,
    TenantLimits,
    hash_key,
    intact_keys,
    parse_key_file,
)
from daybreak_core.settings import Settings
from daybreak_core.text import read_text
from gateway.errors import ForbiddenError

logger = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0
BAD_KEY_MESSAGE = "The API key is missing or wrong. Send one of the server's as `Authorization: Bearer KEY`."


@dataclass(frozen=True)
class Tenant:
    """Holds a tenant's name, and in `terms` its quotas and fair-share weight from the API key file."""

    name: str
    terms: TenantLimits


@dataclass(frozen=True)
class Caller:
    """Describes the holder of a valid API key: its tenant, and whether the key is an admin key."""

    tenant: Tenant
    is_admin: bool

    def check_may_choose_revision(self, name: str) -> None:
        """Raise ForbiddenError if `name`, the revision asked for, is not empty and the caller is no admin."""
        if name and not self.is_admin:
            raise ForbiddenError(
                "Choosing a revision needs an admin key. Make one with `daybreak key --admin`."
            )


class Keyring:
    """Maps API keys to tenants, and reloads the key file when the file changes.

    The file is checked when a request or a metrics scrape comes, at most once a second.
    """

    def __init__(self, settings: Settings) -> None:
        self.is_open = not settings.api_key and not settings.api_keys_file  # Whether no key is needed.
        self._path = settings.api_keys_file
        self._admin_keys = [key.encode() for key in (settings.api_key, settings.launcher_key) if key]
        self._checked_at = time.monotonic()
        # What is wrong with the key file now, and the last version of it that was valid.
        self._fault = ""
        self._valid_file = KeyFile(version=VERSION)
        self._stamp = _stamp(self._path) if self._path else ()
        if self._path:
            self._valid_file = _parse(read_text(self._path, "--api-keys-file"), self._path)
        self._adopt(self._valid_file)

    def identify(self, authorization: bytes) -> Caller | None:
        """Return the caller for the value of an `Authorization` header, or None if its key is not valid.

        If the server has no keys configured, any value is accepted, as an admin of the default tenant.
        Otherwise the key file is first reloaded if it has changed.
        """
        if self.is_open:
            return self._operator
        self._reload()
        scheme, _, key = authorization.partition(b" ")
        # Keys are looked up by their digests, so the time taken reveals nothing about a valid key.
        return self._callers.get(hash_key(key.strip())) if scheme.lower() == b"bearer" else None

    def is_file_broken(self) -> bool:
        """Return whether the key file is missing, unreadable or invalid.

        The file is first reloaded if it has changed. The result is False if no key file is configured.
        """
        self._reload()
        return bool(self._fault)

    def _reload(self) -> None:
        """Read the key file again if it has changed or is broken, at most once every RELOAD_SECONDS.

        While the file is broken, a key works only if its entry is still there, unchanged. So a mistake
        neither keeps a revoked key alive nor locks out the other tenants.
        """
        if not self._path or time.monotonic() - self._checked_at <= RELOAD_SECONDS:
            return
        self._checked_at, stamp, text = time.monotonic(), _stamp(self._path), ""
        if stamp == self._stamp and not self._fault:
            return
        self._stamp = stamp
        try:
            text = read_text(self._path, "--api-keys-file")
            self._valid_file = _parse(text, self._path)
        except SetupError as error:
            if str(error) != self._fault:
                logger.error("%s Until then, only keys whose entries are still intact work.", error)
            self._fault, intact = str(error), intact_keys(text)
            kept = [key for key in self._valid_file.keys if key in intact]
            self._adopt(self._valid_file.model_copy(update={"keys": kept}))
        else:
            self._fault = ""
            self._adopt(self._valid_file)
            logger.info("Read %s again.", self._path)

    def _adopt(self, file: KeyFile) -> None:
        """Replace the accepted API keys with those in `file`, plus the admin keys from the settings."""
        usual = TenantLimits.model_validate({} if self._path else {"resumable_bytes_per_minute": None})

        def tenant(name: str) -> Tenant:
            return Tenant(name, file.tenants.get(name, usual))

        self._operator = Caller(tenant(DEFAULT_TENANT), is_admin=True)
        self._callers = {key.sha256: Caller(tenant(key.tenant), key.admin) for key in file.keys}
        self._callers |= {hash_key(key): self._operator for key in self._admin_keys}
        self.has_several_tenants = any(key.tenant != DEFAULT_TENANT for key in file.keys)


def _parse(text: str, path: Path) -> KeyFile:
    file = parse_key_file(text, path)
    for name in file.tenants.keys() - {DEFAULT_TENANT, *(key.tenant for key in file.keys)}:
        logger.warning("In %s, no key belongs to the tenant %s. Check its spelling.", path, name)
    return file


def _stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes whenever the file does. It is empty if the file cannot be found."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
