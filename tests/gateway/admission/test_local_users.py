"""Tests that on a gateway with no keys, other users of the host may generate but not change the mesh."""

import os
import socket
import subprocess
import sys

import pytest

from daybreak_core.host.socket_owner import is_own_user_or_root

NOBODY = 65534
# The script imports before it changes user, since the other user may be unable to read this Python's library.
POST_AS_NOBODY = f"""
import encodings.idna, http.client, os, sys
os.setuid({NOBODY})
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("POST", sys.argv[2], b'{{"prompt": "a"}}')
print(connection.getresponse().status)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says who owns a socket.")


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")
@pytest.mark.parametrize(
    ("path", "status"),
    [("/admin/drain", 403), ("/admin/rollout", 403), ("/admin/join-file", 403), ("/v1/completions", 200)],
)
def test_another_user_may_only_generate(mesh, path, status):
    command = [sys.executable, "-c", POST_AS_NOBODY, mesh.url.removeprefix("http://"), path]
    assert int(subprocess.check_output(command)) == status


def test_a_forwarded_address_is_not_believed(mesh):
    def drain(**headers):
        return mesh.http.post("/admin/drain", json={"id": "none"}, headers=headers).status_code

    assert (drain(), drain(**{"x-forwarded-for": "127.0.0.1"})) == (404, 403)


@pytest.mark.parametrize(
    ("family", "server_host", "client_host"),
    [
        (socket.AF_INET, "127.0.0.1", "127.0.0.1"),
        (socket.AF_INET6, "::1", "::1"),
        (socket.AF_INET, "127.0.0.1", "::ffff:127.0.0.1"),  # As Java connects.
    ],
)
def test_only_an_open_connection_has_an_owner(family, server_host, client_host):
    if ":" in client_host and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("This host has no IPv6.")
    with socket.create_server((server_host, 0), family=family) as listener:
        server = listener.getsockname()[:2]
        with socket.create_connection((client_host, server[1])):
            accepted, client = listener.accept()
            assert is_own_user_or_root(client[:2], server)
        with accepted:
            assert not is_own_user_or_root(client[:2], server)
