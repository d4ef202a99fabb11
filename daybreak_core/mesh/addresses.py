"""Hosts and ports: parsing them, and finding out early that one cannot be used."""

import contextlib
import errno
import ipaddress
import random
import socket

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

WILDCARDS = ("0.0.0.0", "::")
# Below those that the system hands out, which any connection might take before the service binds it.
SPARE_PORTS = range(10_000, 32_768)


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


def is_public(host: str) -> bool:
    """Return whether `host` is, or resolves to, an address on the internet. An unknown name is not."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return any(ipaddress.ip_address(address[0]).is_global for *_, address in found)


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


def spare_port(host: str, flag: str) -> int:
    """A free one, for a service that will bind it later, and again after each restart."""
    for port in random.SystemRandom().sample(SPARE_PORTS, 20):
        with contextlib.suppress(SetupError):
            return check_port(host, port, flag)
    return check_port(host, 0, flag)


def listen_address(settings: Settings) -> tuple[str, int]:
    """The host and port of --listen, once it is clear that they are safe and agree with --advertise."""
    host, port = split_address(settings.listen, "--listen")
    if not is_loopback(host) and not (settings.mesh_token or settings.insecure):
        raise SetupError(
            f"--listen {settings.listen} can be reached from other hosts. Give every service the same "
            "secret --mesh-token, or pass --insecure on a network that you trust."
        )
    if settings.advertise:
        advertised, _ = split_address(settings.advertise, "--advertise")
        if advertised in WILDCARDS:
            raise SetupError(
                f"--advertise {settings.advertise} names no host. Give one that peers can reach."
            )
        if port == 0 and is_loopback(host) and not is_loopback(advertised):
            raise SetupError(
                f"Peers cannot reach --advertise {settings.advertise} while the service listens on "
                f"{host}. Add --listen, such as 0.0.0.0:7000."
            )
    return host, port
