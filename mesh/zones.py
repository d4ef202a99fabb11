"""Who may call whom. An edge makes outbound connections only, so no other zone calls into it."""

EDGE = "edge"


def is_edge(zone: str) -> bool:
    return zone == EDGE or zone.startswith(f"{EDGE}-")


def reaches(caller_zone: str, zone: str) -> bool:
    return caller_zone == zone or not is_edge(zone)
