"""Decides which network zones may call each other, and checks that links between zones use TLS.

A zone is a group of hosts with the same --zone, such as a data center. Services in an edge zone, named `edge`
or `edge-NAME`, may call other zones but are never called from them.
"""

from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import is_public, split_address
from daybreak_core.mesh.redis_client import first_host, is_remote_plaintext
from daybreak_core.settings import Settings

EDGE = "edge"
TLS_REMEDY = (
    "Give every service --mesh-ca, --mesh-certfile and --mesh-keyfile, or pass --insecure if the network "
    "between the zones is private"
)


def is_edge(zone: str) -> bool:
    return zone == EDGE or zone.startswith(f"{EDGE}-")


def reaches(caller_zone: str, zone: str) -> bool:
    """Return whether a service in `caller_zone` may call one in `zone`.

    Any call is allowed except one into an edge zone from outside it. TLS is not considered here.
    """
    return caller_zone == zone or not is_edge(zone)


def may_leave_zone(settings: Settings) -> bool:
    """Return whether this service may call hosts in other network zones: it has mutual TLS or --insecure.

    Such calls carry prompts and the services' shared secret.
    """
    return bool(settings.mesh_ca) or settings.insecure


def check_zone_links(settings: Settings) -> None:
    """Raise SetupError if this service would send secrets or prompts to a distant network without TLS.

    Three cases are refused, unless --insecure is given: a plaintext Redis at a public address, an edge --zone
    without mutual TLS, and any --zone with a plaintext Redis on another host. The last is refused because
    Redis has no zone, and even a private address may be in a peered network far away.
    """
    if settings.insecure:
        return
    redis = settings.redis or ""
    if is_remote_plaintext(redis) and is_public(first_host(redis) or ""):
        raise SetupError(
            "--redis is at a public address, and its password would be sent without TLS. Give a rediss:// or "
            "rediss+sentinel:// URL, or --insecure if the network is private."
        )
    if is_edge(settings.zone) and not may_leave_zone(settings):
        raise SetupError(
            f"--zone {settings.zone} sends prompts to other zones, which needs TLS. {TLS_REMEDY}."
        )
    if settings.zone and is_remote_plaintext(redis):
        raise SetupError(
            f"--zone {settings.zone} would send Redis's password without TLS. Give "
            "--redis a rediss:// or rediss+sentinel:// URL. Services on Redis's own network can leave --zone "
            "out instead, and --insecure trusts every network."
        )


def check_advertised_address(settings: Settings, address: str) -> None:
    """Raise SetupError if peers would call this service at a public address without TLS, in any zone.

    Nothing is checked under --insecure.
    """
    if not may_leave_zone(settings) and is_public(split_address(address, "--advertise")[0]):
        raise SetupError(
            f"Peers would send prompts and the mesh token to the public address {address} without TLS. Give "
            "every service --mesh-ca, --mesh-certfile and --mesh-keyfile, or give --advertise a private "
            "address, or pass --insecure if the network is private."
        )
