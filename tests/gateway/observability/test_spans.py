"""Tests the gateway's own spans, with scripted workers. tests/operations follows them to a receiver."""

import contextlib
import json
import logging
import re

import grpc
import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.trace import SpanKind, StatusCode

from daybreak.v1.inference_pb2 import GenerateRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub
from daybreak_core.telemetry import logs
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import Script, ScriptedMesh, until

TRACE, PARENT = 0xABC << 100, 0xDEF
CALLER = {"traceparent": f"00-{TRACE:032x}-{PARENT:016x}-01"}


class Recorder(SpanProcessor):
    def __init__(self):
        self.started, self.spans = 0, []

    def on_start(self, span, parent_context=None):
        self.started += 1

    def on_end(self, span):
        self.spans.append(span)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def roots(self, count=1):
        """Wait until there are `count` root spans and every started span has ended, and return the roots."""

        def found():
            return [span for span in self.spans if span.kind is SpanKind.SERVER]

        until(lambda: len(found()) == count and self.started == len(self.spans))
        return found()


@pytest.fixture(scope="module")
def recorded_mesh(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis) as mesh:
        mesh.add("vision"), mesh.add("prefill"), mesh.add("decode", max_num_seqs=1)
        mesh.recorder = Recorder()
        mesh.drain_signal.nodes[0].tracing.add_processor(mesh.recorder)
        yield mesh


@pytest.fixture
def mesh(recorded_mesh):
    recorded_mesh.script = Script()
    recorded_mesh.recorder.__init__()
    yield recorded_mesh
    until(lambda: not recorded_mesh.open_calls())


@pytest.fixture
def logged():
    """Yield a list that collects the gateway's warnings and errors, as parsed JSON log lines."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(json.loads(logs._JsonFormatter("gateway").format(record)))
    logging.getLogger("gateway").addHandler(handler)
    yield lines
    logging.getLogger("gateway").removeHandler(handler)


def complete(mesh, headers=None, **fields):
    return mesh.http.post("/v1/completions", json={"prompt": "abc", **fields}, headers=headers)


def test_a_chat_continues_its_callers_trace_and_keeps_its_text_out(mesh):
    messages = user([{"type": "text", "text": "secret"}, image_part(png())])
    body = {"messages": messages, "stop": ["secret"], "user": "secret", "seed": 5, "max_tokens": 50}
    reply = mesh.http.post("/v1/chat/completions", json=body, headers=CALLER).json()
    (root,), spans = mesh.recorder.roots(), mesh.recorder.spans
    assert (root.name, root.parent.span_id, root is spans[-1]) == ("chat tiny", PARENT, True)
    assert {span.context.trace_id for span in spans} == {TRACE}
    names = {span.context.span_id: span.name for span in spans}
    assert sorted((span.name, names[span.parent.span_id]) for span in spans[:-1]) == [
        ("attempt", "chat tiny"),
        ("call decode", "attempt"),
        ("call prefill", "attempt"),
        ("call vision", "attempt"),
        ("prepare", "chat tiny"),
    ]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "daybreak",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.seed": 5,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_k": 7,
        "gen_ai.response.id": reply["id"].removeprefix("chatcmpl-"),
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": reply["usage"]["completion_tokens"],
        "gen_ai.usage.cache_read.input_tokens": 1,
    }
    assert expected.items() <= dict(root.attributes).items()
    assert all(span.status.is_ok and "secret" not in span.to_json() for span in spans)
    assert not any("Hello" in span.to_json() for span in spans)


def test_a_grpc_caller_is_continued_too(mesh):
    with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
        list(InferenceStub(channel).Generate(GenerateRequest(prompt="abc"), metadata=list(CALLER.items())))
    (root,) = mesh.recorder.roots()
    assert (root.name, root.context.trace_id, root.parent.span_id) == ("text_completion tiny", TRACE, PARENT)


@pytest.mark.parametrize(
    "headers",
    [
        {"traceparent": "nonsense"},
        {"traceparent": f"00-{0:032x}-{PARENT:016x}-01"},
        CALLER | {"tracestate": "\xff=,,=".encode("latin-1")},
        CALLER | {"tracestate": ",".join(f"{'k' * 250}{n}={'v' * 250}" for n in range(32))},
    ],
)
def test_odd_headers_harm_no_request(mesh, headers):
    assert complete(mesh, headers).status_code == 200
    (root,) = mesh.recorder.roots()
    assert root.context.is_valid and not root.context.trace_state and not root.events


def test_a_failure_has_its_code_and_not_its_message(mesh):
    assert complete(mesh, model="secret").status_code == 404
    (root,) = mesh.recorder.roots()
    assert (root.status.status_code, root.attributes["error.type"]) == (StatusCode.ERROR, "model_not_found")
    assert "secret" not in root.to_json()


def test_a_failover_is_an_event_a_failed_call_and_a_logged_line(mesh, logged):
    before = mesh.metric("failovers_total", reason="worker_lost")
    mesh.script.faults["decode"] = [(3, grpc.StatusCode.UNAVAILABLE)]
    assert complete(mesh, CALLER).status_code == 200
    (root,) = mesh.recorder.roots()
    (event,) = root.events
    assert (event.name, event.attributes["daybreak.offset"], root.status.is_ok) == ("failover", 3, True)
    for name in ("attempt", "call decode"):
        assert [span.attributes.get("error.type") for span in mesh.recorder.named(name)] == [
            "worker_lost",
            None,
        ]
    assert [line["trace_id"] for line in logged] == [f"{TRACE:032x}"]
    assert mesh.metric("failovers_total", reason="worker_lost") == before + 1


def test_a_request_that_inherits_a_slot_stays_in_its_own_trace(mesh):
    mesh.script.hangs["decode"] = 2
    body = {"prompt": "abc", "stream": True}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mesh.http.stream("POST", "/v1/completions", json=body))
        until(lambda: mesh.open_calls().get("decode"))
        mesh.script.hangs.clear()
        with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
            second = InferenceStub(channel).Generate(
                GenerateRequest(prompt="x"), metadata=list(CALLER.items())
            )
            until(lambda: mesh.metric("num_requests_waiting") == 1)
            stack.close()
            list(second)
    first, _ = mesh.recorder.roots(2)
    assert first.attributes["daybreak.cancelled"] and first.status.is_ok
    own = {span.name for span in mesh.recorder.spans if span.context.trace_id == TRACE}
    assert own == {"text_completion tiny", "prepare", "queue", "attempt", "call prefill", "call decode"}


def test_a_resumed_stream_goes_on_in_its_first_trace(mesh):
    name = re.search(r"cmpl-\w+", complete(mesh, stream=True, resumable=True).text)[0]
    mesh.http.get(f"/v1/streams/{name}", headers=CALLER).raise_for_status()
    first, second = mesh.recorder.roots(2)
    assert (second.context.trace_id, second.parent.span_id) == (first.context.trace_id, first.context.span_id)
    assert [event.name for event in second.events] == ["resumption"]
    assert [link.context.span_id for link in second.links] == [PARENT]


def test_callers_are_ignored_if_the_operator_says_so(mesh, monkeypatch):
    monkeypatch.setenv("OTEL_PROPAGATORS", "none")
    complete(mesh, CALLER).raise_for_status()
    (root,) = mesh.recorder.roots()
    assert root.parent is None and root.context.trace_id != TRACE


def test_an_unexpected_error_is_logged_inside_its_trace(mesh, monkeypatch, logged):
    monkeypatch.setattr("gateway.core.check_request", None)
    assert complete(mesh, CALLER | {"connection": "close"}).status_code == 500
    (line,) = logged
    assert (line["level"], line["trace_id"]) == ("error", f"{TRACE:032x}") and "TypeError" in line["message"]


def test_a_gateway_serves_with_the_sdk_disabled(folder, shared_redis, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with ScriptedMesh(folder, shared_redis) as mesh:
        mesh.add("prefill"), mesh.add("decode")
        mesh.script.faults["decode"] = [(3, grpc.StatusCode.UNAVAILABLE)]
        for headers in (CALLER, None):
            assert complete(mesh, headers).json()["choices"][0]["text"] == "Hello there"
