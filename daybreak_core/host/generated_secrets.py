"""Generates and stores a mesh token and an API key, for when the operator gives none."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from daybreak_core.host.state_dir import read_state, state_folder, stored_secret, write_state
from daybreak_core.mesh.addresses import WILDCARDS, is_loopback
from daybreak_core.settings import Settings


def with_mesh_token(settings: Settings) -> Settings:
    """Return settings that have a mesh token: the given one, or the one shared by this user's services.

    The token is empty only under --insecure, which lets hosts join each other with no shared secret.
    """
    if settings.mesh_token is not None:
        return settings
    token = "" if settings.insecure else stored_secret(state_folder() / "mesh-token", "--mesh-token")
    return replace(settings, mesh_token=token)


def needs_generated_key(settings: Settings) -> bool:
    """Return whether to generate an API key: the APIs are beyond loopback, with no key or --insecure."""
    has_keys = settings.api_key or settings.api_keys_file
    return not (has_keys or settings.insecure or is_loopback(settings.host))


def api_key_path() -> Path:
    return state_folder() / "api-key"


def generated_api_key() -> str:
    """Return this user's stored API key, generating it on first use."""
    return stored_secret(api_key_path(), "--api-key", prefix="dbk-")


@contextlib.contextmanager
def share_key_with_local_clients(host: str, port: int) -> Iterator[None]:
    """Record, while the context is open, that this process accepts the generated API key at this address.

    `local_api_key` reads the record, so that this user's client commands need no --api-key.
    """
    path = _listener_path(port)
    with contextlib.suppress(OSError):  # On a read-only folder, clients need --api-key.
        write_state(path, json.dumps({"pid": os.getpid(), "host": host}))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def local_api_key(host: str, port: int) -> str | None:
    """Return the generated API key if this user's own gateway is what listens at `host` and `port`.

    The listening process is checked so that the key is not sent to a tunnel or another server on that port.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, psutil.Error):
        gateway = json.loads(read_state(_listener_path(port)))
        if host != gateway["host"] and not (is_loopback(host) and gateway["host"] in WILDCARDS):
            return None
        listeners = {
            each.pid
            for each in psutil.net_connections("tcp")
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
        }
        if listeners == {gateway["pid"]}:
            return read_state(api_key_path()).strip()
    return None


def _listener_path(port: int) -> Path:
    return state_folder() / "listeners" / f"{port}.json"
