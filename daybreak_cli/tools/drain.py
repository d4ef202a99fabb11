"""Implements `daybreak drain`, which gracefully stops one service of a running deployment."""

import time

from daybreak_cli.http import Json, fetch_status, post_json
from daybreak_core.errors import SetupError

POLL_SECONDS = 0.2


def drain_service(url: str, api_key: str | None, service: str) -> None:
    """Ask the gateway at `url` to drain the service whose id is `service`, and wait until it is gone.

    The wait has no time limit. If the service is that gateway itself, a failed status call counts as gone.
    """
    is_this_gateway = post_json(url, api_key, "/admin/drain", {"id": service}, 10).get("is_this_gateway")
    try:
        while _is_member(service, fetch_status(url, api_key)["services"]):
            time.sleep(POLL_SECONDS)
    except SetupError:
        if not is_this_gateway:  # A gateway that drains itself stops answering once it is done.
            raise


def _is_member(name: str, services: list[Json]) -> bool:
    """Return whether the service with the id `name` is still running, according to the gateway's list.

    A service that is listed as unreachable may only be busy, so it counts as running until its Redis record
    is gone. The exception is when a gateway has lost Redis: records do not expire then, so an unreachable
    service counts as gone.
    """
    is_list_stale = any(entry.get("redis_away") for entry in services if entry["role"] == "gateway")
    states = [entry["state"] for entry in services if entry["id"] == name]
    return bool(states) and not (is_list_stale and states == ["unreachable"])
