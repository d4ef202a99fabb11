"""Tests the commands' HTTP client: URLs, keys, TLS, error messages and the retry policy."""

import asyncio
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from daybreak_cli import http
from daybreak_cli.http import ApiError, HttpClient, ServerError, auth_header, parse_url, with_retries
from daybreak_core.errors import SetupError
from daybreak_core.host.generated_secrets import generated_api_key, share_key_with_local_clients
from daybreak_core.mesh.addresses import spare_port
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
    assert (parse_url(url).port, parse_url(url).base_url) == (port, root)


@pytest.mark.parametrize(
    "url", ["", "--json", ":81", "127.0.0.1:99999", "127.0.0.1:a", "ftp://127.0.0.1", "a b"]
)
def test_a_bad_address_is_refused_before_any_call(url):
    with pytest.raises(SetupError, match="must look like"):
        parse_url(url)


@pytest.mark.parametrize("key", ["sec\nret", "secr\u00e9t"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(key):
    with pytest.raises(SetupError, match=r"^--api-key must be ASCII on one line\. Correct it\.$"):
        auth_header(key)


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "tiny"}]}')


async def test_a_private_authority_is_trusted_only_if_ssl_cert_file_names_it(tmp_path, monkeypatch):
    ours, theirs = certify(tmp_path / "a"), certify(tmp_path / "b")

    async def first_model(authority):
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        async with HttpClient(f"https://127.0.0.1:{server.server_port}", None, None) as client:
            return await client.find_model()

    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        serve_over_tls(server, ours)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert await first_model(ours.authority) == {"id": "tiny"}
            for other in (theirs.authority, tmp_path / "absent.pem"):
                with pytest.raises(ServerError, match="is not trusted") as raised:
                    await first_model(other)
                assert "CERTIFICATE_VERIFY_FAILED" in raised.value.reason
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"\0\0\0\4\0\0\0\0\0", "does not speak HTTP"),
        (b"", "Cannot reach Daybreak"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{", "connection to .* broke"),
        (b"HTTP/1.1 200 OK\r\n\r\n<html>", r"did not answer as a Daybreak gateway \(HTTP 200"),
        (b"HTTP/1.1 307 Moved\r\nlocation: /other\r\n\r\n", r"gateway \(HTTP 307"),
        (b"HTTP/1.1 401 No\r\n\r\n", "wants another API key"),
        (b'HTTP/1.1 400 No\r\n\r\n{"error": {"type": "t", "message": "Mend it."}}', r"^Mend it\.$"),
    ],
)
async def test_each_failure_has_its_message_and_no_proxy_is_used(monkeypatch, answer, message):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{spare_port('127.0.0.1', '--port')}")
    monkeypatch.setenv("no_proxy", "")
    async with (
        await asyncio.start_server(respond, "127.0.0.1", 0) as server,
        HttpClient(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "key") as client,
    ):
        with pytest.raises(ServerError, match=message):
            await client.call("/v1/models")


async def test_the_generated_key_goes_only_to_the_gateway_that_accepts_it():
    """A command outlives its gateway, and another server takes the port."""
    requests = []

    async def respond(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")
        writer.close()

    key = generated_api_key()
    async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        with share_key_with_local_clients("127.0.0.1", port):
            client = HttpClient(f"127.0.0.1:{port}", None)
            await client.call("/v1/models")
        async with client:
            await client.call("/v1/models")
    assert [key in request for request in requests] == [True, False]


def test_a_closed_port_is_named_with_its_cause():
    with pytest.raises(ServerError, match=r"\(Connection refused\)\. Start `daybreak serve`"):
        http.fetch_status(f"127.0.0.1:{spare_port('127.0.0.1', '--port')}", None)


@pytest.mark.parametrize(
    ("status", "code", "wait_for_capacity", "expected"),
    [
        (400, None, True, "not retried"),
        (503, "too_many_failures", True, "not retried"),
        (503, "no_worker", False, "not retried"),
        (503, "no_worker", True, "retried for a time"),
        (503, "shutting_down", False, "retried for a time"),
        (429, "overloaded", False, "retried for a time"),
        (429, "overloaded", True, "retried until it works"),
    ],
)
async def test_the_retry_policy(monkeypatch, status, code, wait_for_capacity, expected):
    monkeypatch.setattr(http, "RETRY_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(http, "MAX_OUTAGE_SECONDS", 0.05)
    response = httpx.Response(status, json={"error": {"type": "t", "message": "m", "code": code}})
    calls = []

    async def call():
        calls.append(None)
        if len(calls) < 10:
            raise ApiError("reason", response)

    try:
        await with_retries(call, wait_for_capacity=wait_for_capacity)
        outcome = "retried until it works"
    except ApiError:
        outcome = "retried for a time" if calls[1:] else "not retried"
    assert outcome == expected


def test_the_command_line_starts_without_importing_httpx():
    code = "import sys, daybreak_cli.main; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
