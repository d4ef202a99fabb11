"""Hosts and ports: parsing them, and finding out early that one cannot be used."""

import errno
import ipaddress
import socket

from mesh.errors import SetupError

WILDCARDS = ("0.0.0.0", "::")


def split_address(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or (":" in host and not bracketed) or not port.isdecimal() or int(port) > 65535:
        raise SetupError(
            f"{flag} is {address!r}, but it must be HOST:PORT, such as 10.0.0.5:7000 or [::]:7000."
        )
    return host[1:-1] if bracketed else host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_port(host: str, port: int, flag: str) -> int:
    """Make sure that the port can be bound, and return it. Port 0 finds a free one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:
            return int(probe.getsockname()[1])
    except UnicodeError as error:
        raise SetupError(f"{host!r} is not a host name. Give an address of this machine.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"the port is in use. Stop what is using it, or choose another with {flag}"
        elif error.errno == errno.EACCES:
            problem = f"this user may not use the port. Choose one above 1023 with {flag}"
        else:
            problem = f"{host} is not an address of this machine. Give one that is, or 0.0.0.0 for all"
        raise SetupError(f"Cannot listen on {join_address(host, port)}: {problem}.") from error
