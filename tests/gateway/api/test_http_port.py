"""Tests the REST port with the requests of browsers and unusual HTTP clients."""

import http.client
import json
import select
import socket

import pytest

from gateway.api.http import protocol as http_protocol
from tests.gateway.scripted import ScriptedMesh

BODY = json.dumps({"prompt": "a"}).encode()
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
ROUTES = [("POST", "/v1/completions"), ("POST", "/admin/rollout"), ("GET", "/admin/status"), ("GET", "/")]


def status(mesh, **headers):
    return mesh.http.post("/v1/completions", content=BODY, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example", "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
        {"host": "other.example"},
        {
            "host": "other.example:8000",
            "origin": "http://other.example:8000",
            "sec-fetch-site": "same-origin",
        },
        {"host": "127.0.0.1.other.example"},
        {"host": "localhost@other.example"},
    ],
    ids=str,
)
def test_a_foreign_page_gets_403_on_every_route(mesh, headers):
    for method, path in ROUTES:
        response = mesh.http.request(method, path, content=BODY, headers=headers)
        assert response.status_code == 403 and "--allowed-" in response.json()["error"]["message"]
    assert not mesh.script.calls


def test_curl_and_the_servers_own_pages_are_served(mesh):
    assert status(mesh) == status(mesh, origin=mesh.url) == 200
    for host in ("localhost:9", "LOCALHOST.", "[::1]:8000", "10.1.2.3", "host.docker.internal:8000"):
        assert status(mesh, host=host) == status(mesh, host=host, origin=f"http://{host}") == 200
    # Behind a proxy that ends TLS and rewrites `Host`.
    assert status(mesh, **{"origin": "https://chat.example", "sec-fetch-site": "same-origin"}) == 200


def test_listed_names_and_origins_are_served(folder, shared_redis):
    lists = {"allowed_hosts": ("chat.example", "*.lan"), "allowed_origins": ("https://app.example",)}
    with ScriptedMesh(folder, shared_redis, **lists) as mesh:
        mesh.add("decode")
        assert status(mesh, host="chat.example", origin="https://chat.example") == 200
        assert status(mesh, host="box.lan:8000", origin="https://app.example") == 200
        assert status(mesh, host="plan") == status(mesh, origin="https://app.example:444") == 403


def test_with_a_key_any_host_is_served_but_no_foreign_origin(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, api_key="key") as mesh:
        mesh.add("decode")
        assert status(mesh, host="chat.example", origin="https://chat.example") == 200
        assert status(mesh, host="chat.example", origin="https://other.example") == 403


def exchange(connection, *pieces):
    for piece in pieces:
        connection.sendall(piece)
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_http2_is_ignored(mesh, is_chunked):
    head = POST + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    if is_chunked:
        head, body = (
            head + b"Transfer-Encoding: chunked\r\n\r\n",
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY),
        )
    else:
        head, body = head + b"Content-Length: %d\r\n\r\n" % len(BODY), BODY
    with socket.create_connection(("127.0.0.1", mesh.settings.port), timeout=20) as connection:
        for pieces in (
            [head + body],
            [head, body],
            [head.replace(b": Upgrade,", b": close, Upgrade,") + body],
        ):
            code, reply = exchange(connection, *pieces)
            assert code == 200 and json.loads(reply)["choices"][0]["text"] == "Hello there"


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (b"GET /health HTTP/1.1\r\n", b"Host header"),
        (POST + b"Host: other.example\r\n", b"Host header"),
        (POST + b"Content-Length: many\r\n", b"Content-Length"),
        (b"GET /caf\xc3\xa9 HTTP/1.1\r\nHost: localhost\r\n", b"url"),
        (b"GET http://localhost HTTP/1.1\r\nHost: localhost\r\n", b"Unsupported URL"),
    ],
)
def test_a_malformed_request_is_refused_with_its_cause(mesh, head, cause):
    with socket.create_connection(("127.0.0.1", mesh.settings.port), timeout=20) as connection:
        code, reply = exchange(connection, head + b"\r\n")
    assert code == 400 and cause in reply


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nName: "])
def test_headers_that_never_end_are_refused(mesh, start):
    with socket.create_connection(("127.0.0.1", mesh.settings.port), timeout=10) as connection:
        connection.sendall(start + b"a" * 140_000)
        assert connection.recv(12) == b"HTTP/1.1 431"
    assert status(mesh, name="a" * 60_000) == 200


@pytest.mark.parametrize("offer", [b"", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_a_large_body_that_arrives_with_its_headers_is_not_taken_for_them(mesh, offer):
    body = BODY + b" " * 900_000
    head = POST + b"%sContent-Length: %d\r\n\r\n" % (offer, len(body))
    with socket.create_connection(("127.0.0.1", mesh.settings.port), timeout=20) as connection:
        assert [exchange(connection, head + body)[0] for _ in range(5)] == [200] * 5


@pytest.fixture
def hurried(mesh, monkeypatch):
    """Yield a connection to a server whose header and body timeouts are short."""
    monkeypatch.setattr(http_protocol, "HEADER_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(http_protocol, "BODY_TIMEOUT_SECONDS", 1)
    with socket.create_connection(("127.0.0.1", mesh.settings.port), timeout=20) as connection:
        yield connection


@pytest.mark.parametrize(
    ("is_reused", "start", "drip", "answer"),
    [
        (False, b"", b"", b""),
        (False, b"GET / HTTP/1.1\r\nName: ", b"a", b""),
        (True, b"GET / HTTP/1.1\r\nName: ", b"a", b""),
        (True, b"\r\n", b"", b""),
        (True, b"", b"\r\n", b""),
        (False, POST + b"Content-Length: 9999\r\n\r\n", b" ", b"HTTP/1.1 408"),
    ],
)
def test_a_request_that_never_finishes_arriving_times_out(hurried, is_reused, start, drip, answer):
    if is_reused:
        assert exchange(hurried, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")[0] == 200
    hurried.sendall(start)
    for _ in range(60):
        if select.select([hurried], [], [], 0.3)[0]:
            break
        hurried.sendall(drip)
    try:
        received = hurried.recv(12, socket.MSG_DONTWAIT)
    except ConnectionResetError:  # The server closed while the last byte was on its way.
        received = b""
    assert received == answer


def test_a_slow_response_does_not_time_out_nor_does_the_request_behind_it(mesh, hurried):
    mesh.script.hangs["decode"] = 0
    body = json.dumps({"prompt": "a", "timeout": 2}).encode()
    head = POST + b"Content-Length: %d\r\n\r\n"
    _, reply = exchange(hurried, head % len(body) + body + head % len(BODY))
    assert json.loads(reply)["error"]["code"] == "deadline_exceeded"
    mesh.script.hangs.clear()
    assert exchange(hurried, BODY)[0] == 200
