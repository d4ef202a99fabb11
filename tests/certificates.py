"""Creates test certificates with the commands that docs/deployment.md gives."""

import shutil
import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

NEW_KEY = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


class Certificate(NamedTuple):
    authority: Path
    chain: Path
    key: Path


def certify(folder, names="DNS:daybreak,IP:127.0.0.1"):
    """Create a certificate authority and one certificate signed by it in `folder`, and return the paths."""
    if not shutil.which("openssl"):
        pytest.skip("Needs the openssl command.")
    folder.mkdir()
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=service -keyout own.key -out own.pem -CA ca.pem -CAkey ca.key "
        f"-addext subjectAltName={names} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run([*NEW_KEY, *options.split()], cwd=folder, check=True, capture_output=True)
    return Certificate(folder / "ca.pem", folder / "own.pem", folder / "own.key")


def serve_over_tls(server, certificate):
    """Make a threading HTTP server use TLS, with each handshake in its connection's own thread.

    If handshakes ran in the accepting thread, a client that connects and is then cancelled would block
    `shutdown` forever.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate.chain, certificate.key)
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
