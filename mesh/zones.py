"""Which zones may call each other, and how. An edge makes outbound connections only."""

from mesh.addresses import is_loopback
from mesh.errors import SetupError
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


def check_edge_links(settings: Settings, plaintext_redis_host: str | None) -> None:
    """Refuse an edge service whose links to the cloud's services or to Redis would not be encrypted."""
    if not is_edge(settings.zone) or settings.insecure:
        return
    if not may_leave_zone(settings):
        raise SetupError(
            f"--zone {settings.zone} sends prompts to other zones, which needs TLS. {TLS_REMEDY}."
        )
    if plaintext_redis_host and not is_loopback(plaintext_redis_host):
        raise SetupError(
            f"--zone {settings.zone} would send Redis's password and resumable streams without TLS. Give "
            "--redis a rediss:// URL, or pass --insecure if the network to Redis is private."
        )
