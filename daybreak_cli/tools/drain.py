"""Implements `daybreak drain`: takes one service out of a running mesh without ending any request."""

import time

from daybreak_cli.http import Json, fetch_status, post_json
from daybreak_core.errors import SetupError

POLL_SECONDS = 0.2


def drain_service(url: str, api_key: str | None, service: str) -> None:
    """Ask the gateway to drain the service with this id, and wait until the service has left the mesh."""
    is_this_gateway = post_json(url, api_key, "/admin/drain", {"id": service}, 10).get("is_this_gateway")
    try:
        while _is_member(service, fetch_status(url, api_key)["services"]):
            time.sleep(POLL_SECONDS)
    except SetupError:
        if not is_this_gateway:  # A gateway that drains itself stops answering once it is done.
            raise


def _is_member(name: str, services: list[Json]) -> bool:
    """Return whether the service is still in the mesh.

    A service that misses a status call may only be busy, so it counts as a member until its Redis record is
    gone. Records do not expire while Redis is unreachable, and then a missed call is the only sign.
    """
    is_list_stale = any(entry.get("redis_away") for entry in services if entry["role"] == "gateway")
    states = [entry["state"] for entry in services if entry["id"] == name]
    return bool(states) and not (is_list_stale and states == ["unreachable"])
