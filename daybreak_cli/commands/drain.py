"""`daybreak drain`: take one service out of a running mesh without ending any request."""

import time
from typing import Annotated, Any

import typer

from daybreak_cli.commands.status import fetch_status
from daybreak_cli.http import DEFAULT_URL, ApiKeyOption, UrlOption, post_json
from daybreak_core.errors import SetupError

POLL_SECONDS = 0.2


def drain(
    service: Annotated[str, typer.Argument(metavar="ID", help="As `daybreak status` shows it.")],
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Move a service's requests to the others, and wait until it has exited."""
    is_this_gateway = post_json(url, api_key, "/admin/drain", {"id": service}, 10).get("is_this_gateway")
    try:
        while _is_member(service, fetch_status(url, api_key)["services"]):
            time.sleep(POLL_SECONDS)
    except SetupError:
        if not is_this_gateway:
            raise
    print(f"{service} has left the mesh.")


def _is_member(name: str, services: list[dict[str, Any]]) -> bool:
    """Return whether the service is still in the mesh.

    One that misses a status call may only be busy, so it counts until its record is gone. Records do not
    expire while Redis is away, and then silence is the only sign.
    """
    is_list_stale = any(entry.get("redis_away") for entry in services if entry["role"] == "gateway")
    states = [entry["state"] for entry in services if entry["id"] == name]
    return bool(states) and not (is_list_stale and states == ["unreachable"])
