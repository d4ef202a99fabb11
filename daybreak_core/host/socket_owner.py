"""Finds which user of this host is at the other end of a loopback connection."""

import ipaddress
import os
import struct
from pathlib import Path

Address = tuple[str, int]

TCP_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
ESTABLISHED = "01"


def is_own_user_or_root(client: Address, server: Address) -> bool:
    """Return whether this process's user, or root, owns the client's end of a loopback connection.

    The owner comes from Linux's /proc/net/tcp tables. If those are missing or empty, the result is True.
    """
    # A row has a number, the local and remote addresses, the state, three counters, and the owner.
    rows = [
        row.split() for table in TCP_TABLES if table.exists() for row in table.read_text().splitlines()[1:]
    ]
    # A socket that its process has closed is listed as root's, so only an established one counts.
    return not rows or any(
        row[3] == ESTABLISHED
        and int(row[7]) in (0, os.geteuid())
        and (_read_address(row[1]), _read_address(row[2])) == (_unmapped(*client), _unmapped(*server))
        for row in rows
    )


def _read_address(text: str) -> Address:
    """Parse `HOST:PORT` in hexadecimal, where the host is 32-bit words in this machine's byte order."""
    host, port = text.split(":")
    words = (struct.pack("=I", int(host[start : start + 8], 16)) for start in range(0, len(host), 8))
    return _unmapped(b"".join(words), int(port, 16))


def _unmapped(host: str | bytes, port: int) -> Address:
    """Return `(host, port)`, with an IPv4-mapped IPv6 host converted to plain IPv4."""
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address), port
