"""Which zones may call each other, and how. An edge makes outbound connections only."""

from mesh.errors import SetupError
from mesh.redis_client import is_remote_plaintext
from mesh.settings import Settings

EDGE = "edge"
TLS_REMEDY = (
    "Give every service --mesh-ca, --mesh-certfile and --mesh-keyfile, or pass --insecure if the network "
    "between the zones is private"
)


def is_edge(zone: str) -> bool:
    return zone == EDGE or zone.startswith(f"{EDGE}-")


def reaches(caller_zone: str, zone: str) -> bool:
    return caller_zone == zone or not is_edge(zone)


def may_leave_zone(settings: Settings) -> bool:
    """Return whether this service may send prompts and its mesh token to hosts in other zones."""
    return bool(settings.mesh_ca) or settings.insecure


def check_zone_links(settings: Settings) -> None:
    """Refuse a service in a named zone if its link to Redis, or an edge's to the cloud, lacks TLS.

    Redis has no zone, and a private address may be in a peered network far away. So any Redis on another
    host counts as being in another zone.
    """
    if not settings.zone or settings.insecure:
        return
    if is_edge(settings.zone) and not may_leave_zone(settings):
        raise SetupError(
            f"--zone {settings.zone} sends prompts to other zones, which needs TLS. {TLS_REMEDY}."
        )
    if is_remote_plaintext(settings.redis or ""):
        raise SetupError(
            f"--zone {settings.zone} would send Redis's password and resumable streams without TLS. Give "
            "--redis a rediss:// or rediss+sentinel:// URL. Services on Redis's own network can leave --zone "
            "out instead, and --insecure trusts every network."
        )
