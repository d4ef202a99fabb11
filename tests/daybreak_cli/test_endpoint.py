"""The client behind `daybreak bench`, `eval` and `verify --url`."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from daybreak_cli.endpoint import Endpoint
from daybreak_cli.http import key_header, read_address
from daybreak_core.errors import SetupError
from tests.certificates import certify, serve_over_tls


@pytest.mark.parametrize(
    ("url", "port", "root"),
    [
        ("127.0.0.1:81/v1/", 81, "http://127.0.0.1:81"),
        ("HTTPS://localhost/llm/v1", 443, "https://localhost/llm"),
        ("http://[::1]:81", 81, "http://[::1]:81"),
    ],
)
def test_an_address_may_lack_its_scheme_or_end_in_v1(url, port, root):
    assert (read_address(url).port, read_address(url).root) == (port, root)


@pytest.mark.parametrize(
    "url", ["", "--json", ":81", "127.0.0.1:99999", "127.0.0.1:a", "ftp://127.0.0.1", "a b"]
)
def test_a_bad_address_is_refused_before_any_call(url):
    with pytest.raises(SetupError, match="must look like"):
        read_address(url)


@pytest.mark.parametrize("key", ["sec\nret", "secr\u00e9t"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(key):
    with pytest.raises(SetupError, match=r"^--api-key must be ASCII on one line\. Correct it\.$"):
        key_header(key)


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "tiny"}]}')


async def test_a_private_authority_is_trusted_only_if_ssl_cert_file_names_it(tmp_path, monkeypatch):
    ours, theirs = certify(tmp_path / "a"), certify(tmp_path / "b")

    async def first_model(authority):
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        async with Endpoint(f"https://127.0.0.1:{server.server_port}", None, None) as endpoint:
            return await endpoint.find_model()

    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        serve_over_tls(server, ours)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert await first_model(ours.authority) == {"id": "tiny"}
            for other in (theirs.authority, tmp_path / "absent.pem"):
                with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                    await first_model(other)
        finally:
            server.shutdown()
