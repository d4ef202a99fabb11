"""Tests the path from a token to the socket: event templates, direct writes and disconnects."""

import gc
import json
import logging
import socket
import weakref

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.api.http.encoding import TEXT_SLOT, EventTemplate, encode
from gateway.api.http.open_request import OpenRequest
from gateway.streaming import generation
from tests.gateway.agents import named_events, say
from tests.gateway.conftest import events, user
from tests.gateway.scripted import until

ODD_TEXT = 'a"\\\n\x00\x7f é\u2028\x85日🙂 {}%s'
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": user("a")},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": user("a")},
}
TEXTS = st.text(st.characters(exclude_categories=()))  # These include lone surrogates.
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8)


def raw_request(**fields):
    body = json.dumps({"prompt": "a", "stream": True, **fields}).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES, TEXTS)
def test_encoding_agrees_with_the_standard_library(value, text):
    filled = EventTemplate(encode([TEXT_SLOT, value, TEXT_SLOT])).fill(text)
    for ours, expected in ((encode(value), value), (filled, [text, value, text])):
        assert ours.isascii() and "\n" not in ours
        assert json.loads(ours) == json.loads(json.dumps(expected))


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_chunks_from_a_template_equal_those_that_are_encoded_whole(agent, route):
    def choices(**options):
        response = agent.http.post(route, json=BODIES[route] | {"stream": True, "n": 2, "seed": 1} | options)
        assert response.content.isascii()
        chunks = [chunk | {"id": "", "created": 0} for chunk in events(response)]
        for chunk in chunks:
            chunk["choices"][0].pop("token_ids", None)
        return sorted(chunks, key=lambda chunk: chunk["choices"][0]["index"])

    say(agent, f"<think>{ODD_TEXT}</think>{ODD_TEXT}!")
    # Both choices end on text. A last delta without any would get a chunk only if it lists its tokens.
    length = {"max_tokens": len(agent.script.tokens) - 2}
    agent.script.token_seconds = 0.001
    plain, listed = choices(**length), choices(**length, return_token_ids=True)
    assert plain == listed and len(plain) > 100


def test_events_of_blocks_hold_the_text_and_are_numbered(agent):
    say(agent, f"<think>{ODD_TEXT}</think>{ODD_TEXT}")
    agent.script.token_seconds = 0.001
    responses, messages = (
        named_events(agent.http.post(route, json=BODIES[route] | {"stream": True}))
        for route in ("/v1/responses", "/v1/messages")
    )
    assert [event["sequence_number"] for event in responses] == list(range(len(responses)))
    for kind in ("reasoning_text", "output_text"):
        assert "".join(e["delta"] for e in responses if e["type"] == f"response.{kind}.delta") == ODD_TEXT
    for name in ("thinking", "text"):
        assert "".join(event.get("delta", {}).get(name, "") for event in messages) == ODD_TEXT


@pytest.mark.parametrize("route", BODIES)
def test_no_token_waits_for_a_later_one(mesh, route):
    say(mesh, "abcd#e")
    mesh.script.hangs["decode"], mesh.script.token_seconds = 5, 0.005
    with mesh.http.stream("POST", route, json=BODIES[route] | {"stream": True}, timeout=5) as response:
        assert any('"#"' in line for line in response.iter_lines())


@pytest.mark.parametrize("stream", [False, True])
def test_one_message_with_more_tokens_than_the_backlog_does_not_stall(mesh, monkeypatch, stream):
    monkeypatch.setattr(generation, "BACKLOG_TOKENS", 3)
    body = {"prompt": "a", "stream": stream, "max_tokens": 60, "ignore_eos": True}
    response = mesh.http.post("/v1/completions", json=body)
    chunks = events(response) if stream else [response.json()]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Hello there" * 5


def test_a_fault_in_a_direct_write_ends_only_its_request(mesh, monkeypatch):
    fill = EventTemplate.fill
    monkeypatch.setattr(EventTemplate, "fill", lambda self, text: 1 / 0 if text == "t" else fill(self, text))
    mesh.script.token_seconds = 0.005
    beside = mesh.client.generate_stream("a", max_tokens=36, ignore_eos=True)
    text = next(beside).text
    with pytest.raises(httpx.RemoteProtocolError):
        mesh.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert text + "".join(delta.text for delta in beside) == "Hello there" * 3


@pytest.mark.parametrize(
    "data",
    [raw_request(), raw_request(stream=False, unknown="a" * 70_000), raw_request() * 3],
    ids=["stream", "large body", "pipelined"],
)
def test_a_disconnect_ends_a_request_that_gets_no_tokens(mesh, caplog, data):
    mesh.script.hangs["decode"] = 2
    with socket.create_connection(("127.0.0.1", mesh.settings.port)) as connection:
        connection.sendall(data)
        until(lambda: mesh.open_calls().get("decode"))
    until(lambda: not mesh.metric("num_requests_in_flight"))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_an_answered_request_is_freed_without_a_collection(mesh, monkeypatch, route, stream):
    made, enter = [], OpenRequest.__enter__
    monkeypatch.setattr(
        OpenRequest, "__enter__", lambda self: made.append(weakref.ref(enter(self).permit)) or self
    )
    gc.disable()
    try:
        mesh.http.post(route, json=BODIES[route] | {"stream": stream}).raise_for_status()
        until(lambda: made[0]() is None)
    finally:
        gc.enable()


def test_head_does_not_wait_for_a_resumed_stream_to_end(mesh):
    mesh.script.hangs["decode"] = 2
    body = {"prompt": "a", "stream": True, "resumable": True}
    with mesh.http.stream("POST", "/v1/completions", json=body) as response:
        name = json.loads(next(response.iter_lines()).removeprefix("data: "))["id"]
    assert mesh.http.head(f"/v1/streams/{name}").status_code in (200, 405)  # FastAPI's releases differ.
    until(lambda: not mesh.metric("num_requests_in_flight"))
