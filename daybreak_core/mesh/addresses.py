"""Parses and classifies network addresses, and checks early that a port can be bound."""

import contextlib
import errno
import ipaddress
import random
import socket

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

WILDCARDS = ("0.0.0.0", "::")
# These are below the ephemeral ports, which an outgoing connection might take before the service binds one.
SPARE_PORTS = range(10_000, 32_768)


def split_address(address: str, flag: str) -> tuple[str, int]:
    """Split HOST:PORT, removing an IPv6 host's brackets. Raises a SetupError that names `flag`."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or (":" in host and not bracketed) or not port.isdecimal() or int(port) > 65535:
        raise SetupError(
            f"{flag} is {address!r}, but it must be HOST:PORT, such as 10.0.0.5:7000 or [::]:7000."
        )
    return host[1:-1] if bracketed else host, int(port)


def join_address(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_public(host: str) -> bool:
    """Return whether `host` is, or resolves to, a public IP address. Return False if it does not resolve."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return any(ipaddress.ip_address(address[0]).is_global for *_, address in found)


def check_port(host: str, port: int, flag: str) -> int:
    """Check that `port` can be bound on `host`, and return it. If `port` is 0, return a free port.

    Raises a SetupError that tells the user to change the command-line option `flag`. The port is released
    again, so another process may take it before the caller binds it.
    """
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
    """Return a port that is free now, for a service to bind later. The port is not reserved.

    It is below the ephemeral range, so that no outgoing connection takes it, unless 20 random tries there all
    fail. `flag` is the command-line option to name in errors.
    """
    for port in random.SystemRandom().sample(SPARE_PORTS, 20):
        with contextlib.suppress(SetupError):
            return check_port(host, port, flag)
    return check_port(host, 0, flag)


def listen_address(settings: Settings) -> tuple[str, int]:
    """Return the host and port of --listen, where this service accepts gRPC calls from other services.

    Raises SetupError if the address is not loopback and neither --mesh-token nor --insecure is given, or if
    --advertise is a wildcard, or names a non-loopback host while --listen is on loopback with port 0.
    """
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
