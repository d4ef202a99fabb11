"""Tests full queues, deadlines, slow readers and oversized bodies, as clients meet them."""

import asyncio
import contextlib
import gc
import json
import socket
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import openai
import psutil
import pytest

import daybreak
from daybreak.v1.inference_pb2 import GenerateRequest
from daybreak.v1.inference_pb2_grpc import InferenceStub
from daybreak_core.key_file import TenantLimits
from gateway.admission import tenant_limiter
from gateway.admission.tenants import Tenant
from gateway.routing import router
from gateway.streaming import generation
from gateway.streaming.output_processor import Choice
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import NAME, ScriptedMesh, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_a_full_queue_rejects_with_a_hint_and_urgency_takes_a_slot(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, max_queued_requests=1) as mesh, ThreadPoolExecutor() as pool:
        mesh.add("decode", max_num_seqs=1)
        mesh.script.hangs["decode"] = 3
        running = mesh.client.generate_stream("a")
        assert [next(running).text for _ in range(3)] == list("Hel")
        queued = pool.submit(mesh.client.generate, "b")
        until(lambda: mesh.metric("num_requests_waiting") == 1)

        with pytest.raises(daybreak.OverloadedError, match="queue is full") as rejection:
            mesh.client.generate("c")
        assert 1 <= rejection.value.retry_after < 5
        with pytest.raises(openai.RateLimitError) as rejection:
            mesh.openai.completions.create(model=NAME, prompt="c", stream=True)
        assert (rejection.value.code, int(rejection.value.response.headers["retry-after"]) > 0) == (
            "overloaded",
            True,
        )

        mesh.script.hangs.clear()
        assert mesh.client.generate("d", priority=-1).text == queued.result().text == "Hello there"
        assert "".join(delta.text for delta in running) == "lo there"
        prompts = [bytes(list(request.sequence.token_ids)) for request in mesh.script.requests("decode")]
        assert prompts == [b"a", b"d", b"aHel", b"b"]
        assert (mesh.metric("num_preemptions_total"), mesh.metric("refusals_total")) == (1, 2)
        assert mesh.metric("refusals_total", model_name=NAME, reason="overloaded") == 2


def test_requests_wait_while_the_workers_are_above_their_watermark(bare_mesh):
    bare_mesh.add("decode")
    bare_mesh.script.hangs["decode"], bare_mesh.script.kv_is_full = 1, True
    first = bare_mesh.client.generate_stream("a")
    next(first)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(bare_mesh.client.generate, "b", max_tokens=1)
        until(lambda: bare_mesh.metric("num_requests_waiting") == 1)
        first.close()
        assert second.result().text == "H"


def test_a_deadline_reaches_the_workers_and_ends_the_request(mesh):
    with daybreak.Client(mesh.address, timeout=7) as client:
        client.generate("a")
    assert len(mesh.script.deadlines) == 2 and all(5 < left < 7.5 for left in mesh.script.deadlines)
    mesh.script.hangs["decode"] = 2
    late = mesh.http.post("/v1/completions", json={"prompt": "a", "timeout": 0.2})
    assert (late.status_code, late.json()["error"]["code"]) == (408, "deadline_exceeded")
    assert mesh.http.post("/v1/completions", json={"prompt": "a", "timeout": 0}).status_code == 400


def test_a_request_with_a_deadline_waits_that_long_for_a_worker(bare_mesh, monkeypatch):
    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0)
    bare_mesh.cancel(bare_mesh.add("decode").task)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(bare_mesh.client.generate, "a")
        until(lambda: bare_mesh.metric("num_requests_in_flight") == 1)
        bare_mesh.add("decode")
        assert reply.result().text == "Hello there"


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_reader_that_stalls_gives_up_its_slot(bare_mesh, monkeypatch, comes_back):
    monkeypatch.setattr(generation, "BACKLOG_TOKENS", 50)
    monkeypatch.setattr(generation, "STALL_SECONDS", 60 if comes_back else 0.1)
    bare_mesh.add("decode", max_num_seqs=1)
    bare_mesh.script.token_seconds = 0.002  # Otherwise most of the reply comes in one message.
    # Each chunk is so large that the connection's buffers are soon full.
    monkeypatch.setattr("gateway.api.openai.completions.replies.CompletionReply.chunk_object", "x" * 50_000)
    options = {"prompt": "a", "stream": True, "max_tokens": 600, "ignore_eos": True, "return_token_ids": True}
    body = json.dumps(options)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        connection.connect(("127.0.0.1", bare_mesh.settings.port))
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        head += f"Content-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: bare_mesh.script.calls and not bare_mesh.open_calls())
        assert bare_mesh.metric("generation_tokens_total") < 400
        assert bare_mesh.client.generate("b").text == "Hello there"
        until(lambda: bare_mesh.metric("num_requests_in_flight") == comes_back)
        chunks = [json.loads(line[6:]) for line in connection.makefile("rb") if line.startswith(b"data: {")]
    if not comes_back:
        assert chunks.pop()["error"]["code"] == "slow_reader"
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert tokens == (bare_mesh.script.tokens * 50)[: 600 if comes_back else len(tokens)]


@pytest.fixture
def choices(monkeypatch):
    """Return weak references to every Choice that the test creates, with the garbage collector off."""
    made, create = [], Choice.__init__

    def note(choice, *arguments, **options):
        made.append(weakref.ref(choice))
        create(choice, *arguments, **options)

    monkeypatch.setattr(Choice, "__init__", note)
    gc.disable()
    yield made
    gc.enable()


@pytest.mark.parametrize("api", ["rest", "stream", "resumable", "grpc"])
@pytest.mark.parametrize("ending", ["answered", "left", "late"])
def test_a_request_is_freed_without_a_collection(mesh, choices, api, ending):
    if ending != "answered":
        mesh.script.hangs["decode"] = 2
    is_left, timeout = ending == "left", 0.3 if ending == "late" else 10
    if api == "grpc":
        client = daybreak.Client(mesh.address, timeout=timeout)
        with client, contextlib.suppress(daybreak.DeadlineError):
            for _ in client.chat_stream(user([daybreak.Image(png())])):
                if is_left:
                    break
    else:
        body = {"messages": user([image_part(png())]), "timeout": timeout}
        body |= {"stream": api != "rest", "resumable": api == "resumable"}
        with contextlib.suppress(httpx.ReadTimeout):
            mesh.http.post("/v1/chat/completions", json=body, timeout=0.3 if is_left else 10)
    until(lambda: choices and not any(choice() for choice in choices))


def begin_upload(mesh, stack, size):
    """Open a request to /tokenize, and send only `size` bytes of its body.

    The test's next request may overtake the upload, which is then the one rejected. So tests begin a new
    upload before each request.
    """
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", mesh.settings.port)))
    connection.sendall(
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n" + bytes(size)
    )
    time.sleep(0.1)
    return connection


def test_unfinished_uploads_are_bounded(mesh, monkeypatch):
    def status(padding):
        return mesh.http.post("/tokenize", content='{"prompt": "a"}' + " " * padding).status_code

    monkeypatch.setattr("gateway.admission.tenant_limiter.MAX_HELD_BYTES", 300_000)
    with contextlib.ExitStack() as stack:
        until(lambda: begin_upload(mesh, stack, 250_000) and status(100_000) == 429)
        assert status(0) == 200
    until(lambda: status(100_000) == 200)


def test_requests_that_never_reach_the_queue_are_bounded_too(folder, shared_redis, monkeypatch):
    def status():
        return mesh.http.post("/tokenize", json={"prompt": "a"}).status_code

    monkeypatch.setattr("gateway.admission.controller.SPARE_OPEN_REQUESTS", 1)
    with ScriptedMesh(folder, shared_redis, max_queued_requests=0) as mesh:
        mesh.add("decode", max_num_seqs=1)
        with contextlib.ExitStack() as stack:
            until(lambda: begin_upload(mesh, stack, 0) and status() == 429)
            with pytest.raises(daybreak.OverloadedError, match="too many requests open"):
                mesh.client.generate("a")
            assert mesh.metric("refusals_total") >= 2
        until(lambda: status() == 200)


async def test_a_tenants_large_bodies_leave_threads_for_its_small_ones_and_for_others():
    limiter, ann, bob = (
        tenant_limiter.TenantLimiter(),
        Tenant("ann", TenantLimits()),
        Tenant("bob", TenantLimits()),
    )
    with limiter.permit(ann) as large, limiter.permit(ann) as small, limiter.permit(bob) as other:
        large.grow(2**20), other.grow(2**20)
        release = threading.Event()
        stuck = asyncio.gather(*(large.run(release.wait) for _ in range(tenant_limiter.THREADS)))
        try:
            async with asyncio.timeout(10):
                assert [await small.run(lambda: 1), await other.run(lambda: 2)] == [1, 2]
        finally:
            release.set()
        await stuck
    del large, small, other
    assert not limiter._resources


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Only Linux has the option")
@pytest.mark.parametrize("stream", [True, False])
def test_a_short_reply_that_is_never_read_is_dropped(folder, shared_redis, monkeypatch, stream):
    def connections():
        found = psutil.Process().net_connections("tcp")
        return [entry for entry in found if entry.raddr == connection.getsockname()]

    monkeypatch.setattr("gateway.service.STALL_SECONDS", 0.5)
    monkeypatch.setattr(
        "gateway.api.openai.completions.replies.CompletionReply.chunk_object", "x" * 1_000_000
    )
    body = json.dumps({"prompt": "a" * 200, "stream": stream, "n": 40, "echo": True, "logprobs": 20})
    with ScriptedMesh(folder, shared_redis) as mesh, socket.socket() as connection:
        mesh.add("decode")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", mesh.settings.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(connections)
        until(lambda: not connections() and not mesh.metric("num_requests_in_flight"), seconds=40)


def test_a_grpc_reader_that_stalls_on_the_end_of_a_reply_is_ended(mesh, monkeypatch):
    monkeypatch.setattr(generation, "STALL_SECONDS", 0.3)
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 1024),
    ]
    request = GenerateRequest(prompt="a", max_tokens=400, ignore_eos=True, logprobs=20, n=4)
    with grpc.insecure_channel(mesh.address, options) as channel:
        call = InferenceStub(channel).Generate(request)
        next(call)
        until(lambda: not mesh.metric("num_requests_in_flight"))
        with pytest.raises(grpc.RpcError, match="left unread"):
            list(call)


def test_a_body_of_countless_arrays_is_refused_unparsed(mesh):
    response = mesh.http.post("/v1/completions", content=b'{"prompt": [' + b"[]," * 2**20 + b"not JSON")
    assert "1,179,648 JSON values" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "item", "count"),
    [
        ("prompt", b"1", 30_000_000),
        ("stop_token_ids", b"1", 10_000_000),
        ("stop_token_ids", b"null", 200_000),
    ],
)
def test_refusing_a_huge_list_of_token_ids_takes_little_memory(mesh, field, item, count):
    start = b"{" if field == "prompt" else b'{"prompt": "a", '
    body = b'%s"%s": [%s%s]}' % (start, field.encode(), (item + b",") * (count - 1), item)
    tracemalloc.start()  # The gateway runs in this process.
    try:
        response = mesh.http.post("/v1/completions", content=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6 + 4 * len(body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
