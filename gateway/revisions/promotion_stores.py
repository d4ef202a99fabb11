"""Implements the places where a gateway saves each model's stable revision: a file, Redis and a ConfigMap.

Each store holds one JSON Lines text, whose records are called promotions.
"""

import hashlib
from typing import Protocol, cast

from redis.exceptions import RedisError

from daybreak_core.host.state_dir import read_state, state_folder, write_state
from daybreak_core.mesh.node import Node
from daybreak_core.mesh.redis_client import without_password
from daybreak_core.settings import Settings
from gateway.revisions.config_map import ConfigMap, ConfigMapError

KEY = "promotions.jsonl"


class StoreError(Exception):
    """Reports that the saved stable revisions could not be read or written, with the cause and a remedy."""


class Store(Protocol):
    """Stores one copy of the record of each model's stable revision. Both methods may raise StoreError."""

    async def read(self) -> str:
        """Return the saved records as JSON Lines, or "" if nothing is saved.

        An unreadable file, and a Redis value with a bad signature, also give "".
        """

    async def write(self, text: str) -> None:
        """Replace all saved records with `text`, which is JSON Lines."""


class FileStore:
    """Saves each model's stable revision in a private local file, which survives a loss of Redis's data."""

    def __init__(self, settings: Settings) -> None:
        # A private Redis gets a new URL at each start, so its mesh has a name instead.
        name = settings.mesh_name or f"{without_password(settings.redis or '')} {settings.deployment}"
        self._path = state_folder() / "promotions" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.jsonl"

    async def read(self) -> str:
        try:
            return read_state(self._path)
        except OSError:
            return ""

    async def write(self, text: str) -> None:
        try:
            write_state(self._path, text)
        except OSError as error:
            raise StoreError(
                f"{self._path}: {error.strerror}. Set XDG_STATE_HOME to a writable folder."
            ) from error


class RedisStore:
    """Saves each model's stable revision in Redis, for gateways that restart with an empty disk.

    The value is signed with the mesh token, the secret that all services share.
    """

    def __init__(self, node: Node) -> None:
        self._redis, self._members, self._key = node.redis, node.members, f"{node.key_prefix}{KEY}"

    async def read(self) -> str:
        try:
            record = cast(bytes | None, await self._redis.get(self._key))
        except RedisError as error:
            raise _redis_error(error) from error
        return (self._members.verified_body(record or b"") or b"").decode()

    async def write(self, text: str) -> None:
        try:
            await self._redis.set(self._key, self._members.signed(text.encode()))
        except RedisError as error:
            raise _redis_error(error) from error


class ConfigMapStore:
    """Saves each model's stable revision in the Helm chart's ConfigMap.

    This copy survives when Redis and the gateways' disks are lost together. Writes go to the Kubernetes API
    server, but reads use the mounted copy, which lags by about a minute.
    """

    def __init__(self, config_map: ConfigMap) -> None:
        self._config_map = config_map

    async def read(self) -> str:
        return self._config_map.read(KEY)

    async def write(self, text: str) -> None:
        try:
            await self._config_map.write(KEY, text)
        except ConfigMapError as error:
            raise StoreError(
                f"the ConfigMap: {error}. Let gateways reach the Kubernetes API server, and keep the "
                "chart's RoleBinding."
            ) from error


def _redis_error(error: RedisError) -> StoreError:
    return StoreError(f"Redis: {str(error).rstrip('.')}. Check that it is up and takes writes.")
