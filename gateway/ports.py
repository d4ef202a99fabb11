"""Reserves the gateway's public ports, protects them with a key, and logs where they are."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from dataclasses import replace

from daybreak_core.host.generated_secrets import (
    api_key_path,
    generated_api_key,
    needs_generated_key,
    share_key_with_local_clients,
)
from daybreak_core.mesh.addresses import check_port, is_loopback, join_address
from daybreak_core.settings import Settings

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def reserve_port(host: str, port: int, flag: str) -> Iterator[None]:
    """Keep a port for this gateway's API servers, which each listen on it with SO_REUSEPORT.

    Raises a SetupError that names `flag` if the port is in use. The reserving socket does not listen, so
    Linux gives it no connections. It makes another `daybreak serve` fail even while no API server is
    listening.
    """
    check_port(host, port, flag)
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as holder:
        if family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)  # As the REST listeners have it.
        # Binding needs SO_REUSEADDR because of an earlier run's connections in TIME_WAIT. Left on, it would
        # let any other socket with that option listen here.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield


@contextlib.contextmanager
def protect_ports(settings: Settings) -> Iterator[Settings]:
    """Yield the settings with a generated API key, if other hosts can reach the gateway and it has no key.

    With `--insecure`, this only warns. While the block runs, this user's client commands find a generated
    key.
    """
    if needs_generated_key(settings):
        protected = replace(settings, api_key=generated_api_key())
        with share_key_with_local_clients(settings.host, settings.port):
            logger.info(
                "Other hosts can reach this server, so clients need the API key in %s", api_key_path()
            )
            yield protected
    else:
        if not (settings.api_key or settings.api_keys_file or is_loopback(settings.host)):
            logger.warning("With --insecure, anyone who can reach %s may use this server.", settings.host)
        yield settings


def log_ports(settings: Settings) -> None:
    rest, grpc = (join_address(settings.host, port) for port in (settings.port, settings.grpc_port))
    logger.info("Serving REST at %s and gRPC at %s.", rest, grpc)
