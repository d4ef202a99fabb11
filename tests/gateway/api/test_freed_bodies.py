"""Tests that a request's body is freed when the request ends, without waiting for a garbage collection."""

import contextlib
import gc
import tracemalloc

import grpc
import pytest

from benchmarks.reliability.limit_cases import compact_json
from daybreak.v1.inference_pb2 import ChatMessage, GenerateRequest, OutputFormat, TokenizeRequest, Tool
from tests.gateway.conftest import image_part, user
from tests.gateway.scripted import until

SIZE = 1_000_000
LONG = "a " * (SIZE // 2)
TOOL = {"type": "function", "function": {"name": "f"}}


def assert_freed(send):
    """Assert that a second call of `send` leaves little memory allocated. The first fills the caches."""
    send()
    gc.disable()
    tracemalloc.start()
    try:
        send()
        with contextlib.suppress(AssertionError):
            until(lambda: tracemalloc.get_traced_memory()[0] < SIZE / 2, seconds=3)
        assert tracemalloc.get_traced_memory()[0] < SIZE / 2
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "status"),
    [
        ("/v1/chat/completions", {}, 200),
        ("/v1/chat/completions", {"messages": [1]}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "nobody", "content": "a"}]}, 400),
        ("/v1/chat/completions", {"messages": user(LONG)}, 400),
        ("/v1/chat/completions", {"messages": user([image_part(bytes(SIZE))])}, 400),
        ("/v1/chat/completions", {"lora": "a"}, 400),
        ("/v1/chat/completions", {"tools": [TOOL | {"function": 1}]}, 400),
        ("/v1/chat/completions", {"guided_json": LONG}, 400),
        ("/v1/chat/completions", {"guided_regex": "("}, 400),
        ("/v1/chat/completions", {"temperature": -1}, 400),
        ("/v1/chat/completions", {"model": "other"}, 404),
        ("/v1/messages", {"messages": user([{"type": "other"}])}, 400),
        ("/v1/messages/count_tokens", {"messages": user(1)}, 400),
        ("/tokenize", {"messages": [{"role": "nobody", "content": "a"}]}, 400),
        ("/detokenize", {"tokens": [-1]}, 400),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_rest_body_is_freed_without_a_collection(mesh, route, fields, status, stream):
    body = compact_json({"messages": user("a"), "stream": stream, "unknown": LONG} | fields)

    def send():
        assert mesh.http.post(route, content=body).status_code == status

    assert_freed(send)


def test_a_body_that_is_no_json_is_freed_without_a_collection(mesh):
    body = compact_json({"prompt": LONG})[:-1]
    assert_freed(lambda: mesh.http.post("/v1/completions", content=body))


@pytest.mark.parametrize("method", ["Generate", "Tokenize"])
@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [LONG]},
        {"chat_template_kwargs": LONG},
        {"tools": [Tool(name="f", parameters=LONG)]},
        {"output_format": OutputFormat(json_schema=LONG)},
        {"model": "other", "messages": [ChatMessage(role="user", content=LONG)]},
        {"messages": [ChatMessage(role="nobody", content=LONG)]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_refused_grpc_request_is_freed_without_a_collection(mesh, method, fields):
    request = GenerateRequest(**{"messages": [ChatMessage(role="user", content="a")]} | fields)
    data = (request if method == "Generate" else TokenizeRequest(request=request)).SerializeToString()

    def send():
        with pytest.raises(grpc.RpcError):
            list(channel.unary_stream(f"/daybreak.v1.Inference/{method}")(data))

    with grpc.insecure_channel(mesh.address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert_freed(send)
