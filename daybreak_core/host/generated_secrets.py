"""Generates and stores the secrets that the operator did not give.

They are the API key for clients, and the mesh token, with which services authenticate to each other.
"""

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
    """Return `settings` with `mesh_token`, the secret that services share, filled in.

    A token that the operator gave is kept. If none was given, the token is empty under --insecure, which lets
    hosts join each other with no shared secret. Otherwise it is generated once and stored on disk, so that
    all of this user's services on this host agree.
    """
    if settings.mesh_token is not None:
        return settings
    token = "" if settings.insecure else stored_secret(state_folder() / "mesh-token", "--mesh-token")
    return replace(settings, mesh_token=token)


def needs_generated_key(settings: Settings) -> bool:
    """Return whether the gateway must generate an API key to protect itself.

    That is so when it listens on a non-loopback address and the operator gave neither keys nor --insecure.
    """
    has_keys = settings.api_key or settings.api_keys_file
    return not (has_keys or settings.insecure or is_loopback(settings.host))


def api_key_path() -> Path:
    return state_folder() / "api-key"


def generated_api_key() -> str:
    """Return this user's stored API key, generating it on first use."""
    return stored_secret(api_key_path(), "--api-key", prefix="dbk-")


@contextlib.contextmanager
def share_key_with_local_clients(host: str, port: int) -> Iterator[None]:
    """Let this user's client commands call the gateway at `host` and `port` without --api-key.

    While the context is open, a state file records that this process or its children listen at that address
    and accept the generated API key. `local_api_key` reads the file.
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
    """Return the generated API key if this user's own gateway listens at `host` and `port`, else None.

    The listening process is checked so that the key is not sent to a tunnel or another server on that port.
    The result is also None unless that gateway has offered the key through `share_key_with_local_clients`.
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
        # With --api-server-count, the listeners are the gateway's child processes.
        if listeners and all(
            pid and gateway["pid"] in (pid, psutil.Process(pid).ppid()) for pid in listeners
        ):
            return read_state(api_key_path()).strip()
    return None


def _listener_path(port: int) -> Path:
    return state_folder() / "listeners" / f"{port}.json"
