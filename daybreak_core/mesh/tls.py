"""Checks and loads the TLS certificates of the public APIs and of mutual TLS between services."""

import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path

import grpc

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

# Services come and go at any address, so their certificates are for this name instead.
MESH_NAME = "daybreak"


def check_certificates(settings: Settings) -> None:
    """Raise SetupError unless the given certificate and key files are complete and usable.

    gRPC would accept bad files, and then fail every handshake without saying why.
    """
    if _given(settings, "ssl_certfile", "ssl_keyfile"):
        with _explaining("--ssl-certfile and --ssl-keyfile"):
            _context(ssl.PROTOCOL_TLS_SERVER, settings.ssl_certfile, settings.ssl_keyfile)
    if _given(settings, "mesh_ca", "mesh_certfile", "mesh_keyfile"):
        with _explaining("--mesh-ca, --mesh-certfile and --mesh-keyfile"):
            _try_handshake(settings)


def public_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """Return the TLS credentials of the public gRPC API, or None if it has no certificate."""
    if not (settings.ssl_certfile and settings.ssl_keyfile):
        return None
    return grpc.ssl_server_credentials(
        [(settings.ssl_keyfile.read_bytes(), settings.ssl_certfile.read_bytes())]
    )


def mesh_credentials(settings: Settings) -> tuple[grpc.ServerCredentials, grpc.ChannelCredentials] | None:
    """Return the server's and the client's credentials for mutual TLS, or None if it is not configured.

    Each end presents its certificate, and accepts only one that --mesh-ca has signed.
    """
    if not (settings.mesh_ca and settings.mesh_certfile and settings.mesh_keyfile):
        return None
    authority, key, chain = map(
        Path.read_bytes, (settings.mesh_ca, settings.mesh_keyfile, settings.mesh_certfile)
    )
    return (
        grpc.ssl_server_credentials([(key, chain)], authority, require_client_auth=True),
        grpc.ssl_channel_credentials(authority, key, chain),
    )


def _given(settings: Settings, *names: str) -> bool:
    """Return whether all the named settings are set. Raises SetupError if only some are."""
    flags = {"--" + name.replace("_", "-"): getattr(settings, name) for name in names}
    missing = [flag for flag, value in flags.items() if value is None]
    if 0 < len(missing) < len(flags):
        raise SetupError(f"TLS needs {', '.join(flags)} together. Add {' and '.join(missing)}.")
    return not missing


@contextlib.contextmanager
def _explaining(flags: str) -> Iterator[None]:
    """Turn an error in loading or verifying certificates into a SetupError that names the flags."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise SetupError(
            f"Peers would refuse --mesh-certfile ({error.verify_message}). Have --mesh-ca sign one for "
            f"the DNS name {MESH_NAME}, for servers and clients."
        ) from error
    except OSError as error:
        raise SetupError(
            f"Cannot use {flags} ({error.strerror}). Give PEM files, with the certificate's own key "
            "and no passphrase."
        ) from error


def _context(side: "ssl._SSLMethod", chain: Path | None, key: Path | None) -> ssl.SSLContext:
    assert chain is not None
    context = ssl.SSLContext(side)
    context.load_cert_chain(chain, key, password="")  # Without one, OpenSSL asks at the terminal.
    return context


def _try_handshake(settings: Settings) -> None:
    """Check that peers would accept --mesh-certfile, by using it at both ends of an in-memory handshake."""
    server, client = (
        _context(side, settings.mesh_certfile, settings.mesh_keyfile)
        for side in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
    )
    for context in (server, client):
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(settings.mesh_ca)
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = (
        client.wrap_bio(to_client, to_server, server_hostname=MESH_NAME),
        server.wrap_bio(to_server, to_client, server_side=True),
    )
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
