"""Refusals that follow a first one skip the routes. No client may be able to tell."""

import contextlib
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import daybreak
from gateway.admission import crowding
from gateway.api.http.body import Body
from tests.gateway.admission.test_tenants import ask, entry
from tests.gateway.conftest import user
from tests.gateway.scripted import NAME, ScriptedMesh, until

ORIGIN = "http://a.test"
BODIES = {
    "completions": {"prompt": "a"},
    "chat/completions": {"messages": user("a"), "stream": True, "priority": None},
    "responses": {"input": "a", "model": NAME, "priority": 3},
    "messages": {"messages": user("a"), "model": NAME, "max_tokens": 4},
}


@pytest.fixture
def full(folder, shared_redis, tmp_path, monkeypatch):
    """Ann has the one seat and has filled her queue. Closing `seated` lets the queue move."""
    monkeypatch.setattr(crowding, "CROWDED_SECONDS", 60)
    (keys := tmp_path / "keys.toml").write_text("version = 1\n" + entry("ann") + entry("bob"))
    settings = {"api_key": "admin", "api_keys_file": keys, "allowed_origins": (ORIGIN,)}
    with ScriptedMesh(folder, shared_redis, max_queued_requests=1, **settings) as mesh:
        mesh.add("decode", max_num_seqs=1)
        mesh.script.hangs["decode"] = 1
        with daybreak.Client(mesh.address, api_key="ann") as client, ThreadPoolExecutor() as pool:
            mesh.seated = client.generate_stream("a")
            next(mesh.seated)
            mesh.script.hangs.clear()
            mesh.queued = pool.submit(client.generate, "b")
            until(lambda: mesh.metric("num_requests_waiting") == 1)
            yield mesh
            mesh.seated.close()


@pytest.fixture
def parsed(monkeypatch):
    bodies, parse = [], Body.parse.__func__
    monkeypatch.setattr(Body, "parse", classmethod(lambda cls, data: bodies.append(data) or parse(cls, data)))
    return bodies


@pytest.mark.parametrize("route", BODIES)
def test_a_repeated_refusal_is_the_same_and_is_not_parsed(full, parsed, route):
    headers = {"authorization": "", "x-api-key": "ann", "origin": ORIGIN}
    first, second = (full.http.post(f"/v1/{route}", json=BODIES[route], headers=headers) for _ in range(2))
    assert (first.status_code, second.status_code, len(parsed)) == (429, 429, 1)
    assert (first.text, first.headers.keys()) == (second.text, second.headers.keys())
    assert second.headers["access-control-allow-origin"] == ORIGIN
    assert full.metric("refusals_total", model_name=NAME, reason="overloaded") == 2


def test_whatever_admission_would_not_refuse_goes_on(full):
    assert ask(full, "ann").status_code == 429
    assert ask(full, "nobody").status_code == 401
    assert ask(full, "ann", model="other").status_code == 404
    assert ask(full, "ann", priority="high").status_code == 400
    ann = {"authorization": "Bearer ann"}
    for body in (b"", b"{", b"[" * 5000):
        assert full.http.post("/v1/completions", content=body, headers=ann).status_code == 400
    for header in ("x-daybreak-revision", "x-daybreak-workers"):
        reply = full.http.post("/v1/completions", json={"prompt": "a"}, headers=ann | {header: "x"})
        assert reply.status_code == 403
    assert full.http.post("/tokenize", json={"prompt": "a"}, headers=ann).status_code == 200
    assert ask(full, "ann", priority=-1).json()["choices"][0]["text"] == "Hello there"


def test_another_tenant_and_a_queue_that_has_emptied_are_served(full):
    assert ask(full, "ann").status_code == 429
    with ThreadPoolExecutor() as pool:
        other = pool.submit(ask, full, "bob")
        until(lambda: full.metric("num_requests_waiting") == 2)
        full.seated.close()
    assert full.queued.result().text == other.result().json()["choices"][0]["text"] == "Hello there"
    assert ask(full, "ann").status_code == 200


def test_a_body_that_comes_in_pieces_stays_whole(full):
    assert ask(full, "ann").status_code == 429
    body = json.dumps({"prompt": "pieces", "priority": -1, "echo": True})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ann\r\nConnection: close\r\n"
    with socket.create_connection(("127.0.0.1", full.settings.port), timeout=10) as connection:
        for piece in (f"{head}Content-Length: {len(body)}\r\n\r\n", body[:15], body[15:]):
            connection.sendall(piece.encode())
            time.sleep(0.05)
        with connection.makefile("rb") as reply:
            assert b'"piecesHello there"' in reply.read()


def test_bodies_that_are_held_back_count_as_open_requests(full, monkeypatch):
    monkeypatch.setattr("gateway.core.SPARE_VISITS", 2)
    assert ask(full, "ann").status_code == 429
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ann\r\nContent-Length: 9\r\n\r\n"
    )
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", full.settings.port)
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(4)]
        for connection in connections:
            connection.sendall(head)
        (refused,), _, _ = select.select(connections, [], [], 10)
        assert refused.recv(12) == b"HTTP/1.1 429"


def test_a_sample_of_refusals_takes_the_ordinary_path(full, parsed, monkeypatch):
    monkeypatch.setattr(crowding, "CROWDED_SECONDS", 0.05)
    until(lambda: ask(full, "ann").status_code == 429 and len(parsed) == 3)
