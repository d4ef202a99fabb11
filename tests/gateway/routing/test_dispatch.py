"""Tests routing, failing workers and clients that disconnect."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
from grpc import RpcError, StatusCode, insecure_channel

import daybreak
from daybreak.errors import ERROR_CODE_KEY
from daybreak.v1.sequence_pb2 import SequenceUpdate
from daybreak_core.errors import STEP_FAILED, SetupError
from daybreak_core.mesh.node import join
from gateway.routing import router
from gateway.service import serve
from testkit.mesh import processes
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import NAME, ScriptedMesh, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI deprecates its completions route.


def test_prefill_and_decode_get_one_kv_transfer(mesh):
    mesh.client.generate("abc")
    (prefill,), (decode,) = mesh.script.requests("prefill"), mesh.script.requests("decode")
    assert prefill.sequence == decode.sequence
    assert decode.source == mesh.workers[1].node.address


def test_all_requests_share_one_stream_to_a_worker_and_a_broken_one_is_replaced(bare_mesh):
    worker = bare_mesh.add("decode")
    bare_mesh.script.hangs["decode"] = 3
    replies = [bare_mesh.client.generate_stream(prompt) for prompt in "abc"]
    assert [[next(reply).text for _ in range(3)] for reply in replies] == [list("Hel")] * 3
    [stream] = worker.stream_tasks
    bare_mesh.script.hangs.clear()
    worker.task.get_loop().call_soon_threadsafe(stream.cancel)
    assert ["".join(delta.text for delta in reply) for reply in replies] == ["lo there"] * 3
    assert len(worker.stream_tasks) == 2


def test_a_router_that_was_stopped_and_started_again_keeps_its_streams(checkpoint, shared_redis, monkeypatch):
    async def run_twice(self, run=router.Router.run):
        first = asyncio.create_task(run(self))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        await run(self)

    monkeypatch.setattr(router.Router, "run", run_twice)
    with ScriptedMesh(checkpoint("llama"), shared_redis) as mesh:
        worker = mesh.add("decode")
        assert [mesh.client.generate(prompt).text for prompt in "abc"] == ["Hello there"] * 3
        assert len(worker.stream_tasks) == 1


def test_choices_send_an_image_once(mesh):
    mesh.client.chat("Hi", images=[daybreak.Image(png())], n=8)
    assert len(mesh.script.requests("vision")) == 1


def test_a_reply_that_prefill_ends_does_not_wait_for_decode(mesh):
    mesh.script.hangs["decode"] = 0
    assert mesh.client.generate("a", stop="H").token_ids == [ord("H")]


def test_a_frozen_prefill_does_not_hold_up_decode(mesh):
    mesh.script.hangs["prefill"] = 0
    assert mesh.client.generate("a").text == "Hello there"


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_without_prefill_decode_does_all(bare_mesh, max_tokens):
    bare_mesh.add("decode")
    (choice,) = bare_mesh.client.generate("abc", max_tokens=max_tokens, prompt_logprobs=0).choices
    assert (choice.text, len(choice.prompt_logprobs)) == ("Hello"[:max_tokens], 2)
    assert [request.source for request in bare_mesh.script.requests("decode")] == [""]


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.ABORTED])
def test_a_new_attempt_carries_the_tokens_so_far(mesh, code):
    mesh.script.faults["decode"] = [(4, code), (2, code)]
    (choice,) = mesh.client.generate("ab", logprobs=0, prompt_logprobs=0).choices
    assert (choice.text, len(choice.prompt_logprobs)) == ("Hello there", 1)
    assert [entry.token_id for entry in choice.logprobs] == choice.token_ids
    sequences = [request.sequence for request in mesh.script.requests("decode")]
    assert [bytes(list(s.token_ids)) for s in sequences] == [b"ab", b"abHell", b"abHello "]
    assert [(s.prompt_length, s.id[-2:]) for s in sequences] == [(2, "-1"), (2, "-2"), (2, "-3")]


@pytest.mark.parametrize("role", ["vision", "prefill"])
def test_other_workers_may_fail_too(mesh, role):
    mesh.script.faults[role] = [(0, StatusCode.UNAVAILABLE)]
    reply = mesh.client.chat("Hi", images=[daybreak.Image(png())], prompt_logprobs=0)
    assert (reply.text, len(reply.choices[0].prompt_logprobs)) == (
        "Hello there",
        reply.usage.prompt_tokens - 1,
    )


def test_attempts_are_bounded_and_a_stream_tells_of_its_failure(mesh):
    mesh.script.faults["decode"] = [(2, StatusCode.UNAVAILABLE)] * 40
    text = ""
    with pytest.raises(openai.APIError, match="failed 32 times"):
        for chunk in mesh.openai.completions.create(model=NAME, prompt="a", stream=True):
            text += chunk.choices[0].text
    assert (text, len(mesh.script.requests("decode"))) == ("Hell", 32)
    mesh.script.faults.clear()
    assert mesh.client.generate("a").text == "Hello there"  # The workers lived, so the prompt is not banned.


def test_failures_are_forgiven_once_the_reply_has_got_on(mesh):
    mesh.script.faults["decode"] = [(40, StatusCode.UNAVAILABLE)] * 5
    assert mesh.client.generate("a", max_tokens=240, ignore_eos=True).token_ids == mesh.script.tokens * 20


@pytest.mark.parametrize(("code", "status"), [(StatusCode.INVALID_ARGUMENT, 400), (StatusCode.INTERNAL, 500)])
def test_other_failures_are_not_retried(mesh, code, status):
    mesh.script.hangs["prefill"] = 0
    mesh.script.faults["decode"] = [(0, code)]
    response = mesh.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert (response.status_code, len(mesh.script.requests("decode"))) == (status, 1)
    assert "as scripted" in response.json()["error"]["message"]


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.INTERNAL])
def test_a_client_is_not_told_the_address_of_a_peer(bare_mesh, code):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        channel = insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        with channel, pytest.raises(RpcError) as refusal:
            channel.unary_unary("/any")(b"")
    assert address in refusal.value.details()
    bare_mesh.add("decode")
    bare_mesh.script.details = f"A fetch from [::1]:7000 or (pod-0.mesh:443) gave: {refusal.value.details()}"
    bare_mesh.script.faults["decode"] = [(0, code)] * 32
    message = bare_mesh.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
    assert "A fetch from a peer or (a peer) gave" in message and "127.0.0.1" not in message


def test_a_failed_step_is_tried_on_another_worker_and_then_given_up(bare_mesh):
    script = bare_mesh.script
    bare_mesh.add("decode"), bare_mesh.add("decode")
    script.trailers, script.faults["decode"] = ((ERROR_CODE_KEY, STEP_FAILED),), [(2, StatusCode.INTERNAL)]
    assert bare_mesh.client.generate("a" * 999).text == "Hello there"
    assert len({worker for worker, _ in script.calls}) == 2
    script.faults["decode"] = [(0, StatusCode.INTERNAL)] * 3
    failed, again = (bare_mesh.http.post("/v1/completions", json={"prompt": "b"}) for _ in range(2))
    assert (failed.status_code, again.json()["error"]["code"]) == (500, "request_set_aside")


def test_a_worker_that_fails_every_step_gets_no_prompt_banned(bare_mesh):
    script = bare_mesh.script
    bare_mesh.add("decode")
    script.trailers, script.faults["decode"] = (
        ((ERROR_CODE_KEY, STEP_FAILED),),
        [(0, StatusCode.INTERNAL)] * 8,
    )
    assert bare_mesh.client.generate("a").text == "Hello there"


def test_a_failed_step_is_reported_when_its_worker_has_exited_since(bare_mesh, monkeypatch):
    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.1)
    script = bare_mesh.script
    bare_mesh.add("decode")
    script.trailers, script.details = ((ERROR_CODE_KEY, STEP_FAILED),), "its logits are not finite"
    script.faults["decode"], script.hangs["decode"] = [(0, StatusCode.INTERNAL)], 1
    with ThreadPoolExecutor() as pool:
        response = pool.submit(bare_mesh.http.post, "/v1/completions", json={"prompt": "a"})
        until(lambda: len(script.calls) == 2)
        bare_mesh.cancel(bare_mesh.workers[0].task)
        error = response.result().json()["error"]
    assert error["code"] == "no_worker" and "not finite" in error["message"]


@contextlib.contextmanager
def hanging_suspect(mesh, prompt, updates):
    """Run a request that loses two workers, and whose isolated attempt hangs after `updates` updates."""
    mesh.script.faults["decode"], mesh.script.hangs["decode"] = [(0, StatusCode.UNAVAILABLE)] * 2, updates
    with ThreadPoolExecutor() as pool, daybreak.Client(mesh.address) as client:
        pool.submit(client.generate, prompt)
        until(lambda: len(mesh.script.requests("decode")) == 3)
        mesh.script.hangs.clear()
        yield


def test_a_suspect_that_no_worker_can_continue_holds_up_no_other_request(bare_mesh):
    first = bare_mesh.add("decode")
    with hanging_suspect(bare_mesh, "a", 1):
        bare_mesh.cancel(first.task)
        bare_mesh.add("decode", fingerprint=b"\x02")
        assert bare_mesh.client.generate("b").text == "Hello there"


def test_the_wait_for_a_reserved_worker_is_bounded(bare_mesh, monkeypatch):
    bare_mesh.add("decode")
    with hanging_suspect(bare_mesh, "a", 1):
        monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.2)
        response = bare_mesh.http.post("/v1/completions", json={"prompt": "b"})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")


def test_a_suspect_is_cleared_once_its_prompt_is_computed_past_the_failures(bare_mesh):
    worker = bare_mesh.add("decode")
    updates = worker.updates

    def with_progress(sequence):
        yield from (SequenceUpdate(num_computed_tokens=n) for n in range(100, sequence.prompt_length, 100))
        yield from updates(sequence)

    worker.updates = with_progress
    with hanging_suspect(bare_mesh, "a" * 999, 8):
        assert bare_mesh.client.generate("b").text == "Hello there"


def test_a_request_that_waits_for_vision_leaves_its_slot_to_text(bare_mesh):
    bare_mesh.add("decode", max_num_seqs=1)
    bare_mesh.cancel(bare_mesh.add("vision").task)
    with ThreadPoolExecutor() as pool:
        with_image = pool.submit(bare_mesh.client.chat, "Hi", images=[daybreak.Image(png())])
        until(lambda: bare_mesh.metric("num_requests_in_flight") == 1)
        assert bare_mesh.client.generate("a").text == "Hello there" and not with_image.done()
        bare_mesh.add("vision")
        assert with_image.result().text == "Hello there"


def test_a_workers_refusal_keeps_its_code(mesh):
    mesh.script.hangs["prefill"] = 0
    mesh.script.faults["decode"] = [(0, StatusCode.INVALID_ARGUMENT)]
    mesh.script.trailers = ((ERROR_CODE_KEY, "context_length_exceeded"),)
    response = mesh.http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_lost_embeddings_are_encoded_again_and_the_worker_is_not_blamed(mesh, monkeypatch):
    excluded = []
    monkeypatch.setattr(router.Router, "exclude", lambda _, member: excluded.append(member.role))
    mesh.script.faults["decode"] = [(2, StatusCode.ABORTED)]
    assert mesh.client.chat("Hi", images=[daybreak.Image(png())]).text == "Hello there"
    assert (excluded, len(mesh.script.requests("vision"))) == (["vision"], 2)


def test_a_stream_waits_for_restarted_workers(bare_mesh):
    first = [bare_mesh.add("vision"), bare_mesh.add("decode")]
    bare_mesh.script.hangs["decode"] = 3
    stream = bare_mesh.client.chat_stream("Hi", images=[daybreak.Image(png())])
    assert [next(stream).text for _ in range(3)] == list("Hel")
    bare_mesh.script.hangs.clear()
    for worker in first:
        bare_mesh.cancel(worker.task)
    stray = bare_mesh.add("decode", fingerprint=b"\x02")
    vision, _ = bare_mesh.add("vision"), bare_mesh.add("decode")
    assert "".join(delta.text for delta in stream) == "lo there"
    assert bare_mesh.script.last_sequence.images[0].source == vision.node.address
    assert stray not in dict(bare_mesh.script.calls)


def test_the_wait_for_a_worker_is_bounded(bare_mesh, monkeypatch):
    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.2)
    bare_mesh.cancel(bare_mesh.add("decode").task)
    assert bare_mesh.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_a_begun_reply_outwaits_the_bound_while_a_replacement_loads(bare_mesh, monkeypatch):
    async def load_for_ever():
        async with join(bare_mesh.settings, "decode"):
            await asyncio.Event().wait()

    monkeypatch.setattr(router, "WORKER_WAIT_SECONDS", 0.1)
    first = bare_mesh.add("decode")
    bare_mesh.script.hangs["decode"] = 3
    stream = bare_mesh.client.generate_stream("a")
    assert [next(stream).text for _ in range(3)] == list("Hel")
    loading = bare_mesh._start(load_for_ever())
    until(lambda: "starting" in bare_mesh.states().values())
    bare_mesh.script.hangs.clear()
    bare_mesh.cancel(first.task)
    time.sleep(0.5)
    bare_mesh.add("decode")
    assert "".join(delta.text for delta in stream) == "lo there"
    bare_mesh.cancel(loading)


def test_the_least_loaded_worker_is_picked(bare_mesh):
    workers = [bare_mesh.add("decode") for _ in range(2)]
    bare_mesh.script.hangs["decode"] = 1
    stream = bare_mesh.client.generate_stream("a", n=5)
    next(stream)
    until(lambda: sorted(worker.open_calls for worker in workers) == [2, 3])
    lighter = min(workers, key=lambda worker: worker.open_calls)
    for _ in range(2):
        bare_mesh.client.generate("a", max_tokens=1)
        assert bare_mesh.script.calls[-1][0] is lighter
    stream.close()


def test_workers_that_disagree_are_left_out_and_named(bare_mesh, caplog):
    decode = bare_mesh.add("decode")
    other_weights = bare_mesh.add("prefill", fingerprint=b"\xff")
    bare_mesh.add("prefill", "big")
    assert bare_mesh.client.generate("a").text == "Hello there"
    assert [worker for worker, _ in bare_mesh.script.calls] == [decode]
    [warning] = [message for message in caplog.messages if message.startswith("Not using")]
    assert other_weights.node.id in warning and "fingerprint is ff" in warning
    model = bare_mesh.http.get("/admin/status").json()["models"][0]
    assert model["mismatched_workers"] == [other_weights.node.id]
    table = processes.daybreak("status", "--url", bare_mesh.url).stdout
    assert f"--dtype differ: {other_weights.node.id}" in table


STAGES = {
    "vision": ({"vision": 0}, {"vision": 1}),
    "prefill": ({"prefill": 0, "decode": 0}, {"vision": 1, "prefill": 1, "decode": 1}),
    "decode": ({"decode": 3}, {"vision": 1, "prefill": 1, "decode": 1}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("hangs", "calls"), STAGES.values(), ids=STAGES)
def test_a_client_that_leaves_ends_every_call(mesh, hangs, calls, stream):
    mesh.script.hangs.update(hangs)
    body = json.dumps({"messages": user([image_part(png())]), "stream": stream})
    with socket.create_connection(("127.0.0.1", mesh.settings.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        until(lambda: mesh.open_calls() == calls)
    until(lambda: not mesh.open_calls())


@pytest.mark.parametrize(("hangs", "calls"), STAGES.values(), ids=STAGES)
def test_a_grpc_client_that_leaves_ends_every_call(mesh, hangs, calls):
    mesh.script.hangs.update(hangs)
    with ThreadPoolExecutor() as pool, daybreak.Client(mesh.address) as client:
        pool.submit(client.chat, "Hi", images=[daybreak.Image(png())])
        until(lambda: mesh.open_calls() == calls)
    until(lambda: not mesh.open_calls())


def test_shutting_down_tells_the_clients(bare_mesh):
    bare_mesh.add("decode")
    bare_mesh.script.hangs["decode"] = 1
    stream = bare_mesh.openai.completions.create(model=NAME, prompt="a", stream=True)
    next(stream)
    bare_mesh.cancel(bare_mesh.gateway)
    with pytest.raises(openai.APIError, match="shutting down"):
        next(stream)


def test_a_gateway_that_drains_refuses_new_requests_and_waits_for_the_others(folder, shared_redis):
    with ScriptedMesh(folder, shared_redis, drain_timeout=1) as mesh:
        mesh.add("vision"), mesh.add("decode")
        mesh.script.hangs["decode"] = 1
        stream = mesh.client.generate_stream("a")
        next(stream)
        start = time.monotonic()
        assert mesh.http.post("/admin/drain", json={"id": next(iter(mesh.states()))}).status_code == 200
        refusals = mesh.http.get("/ready"), mesh.http.post("/v1/completions", json={"prompt": "a"})
        assert {(r.status_code, r.json()["error"]["code"]) for r in refusals} == {(503, "shutting_down")}
        with pytest.raises(daybreak.UnavailableError, match="shutting down"):
            next(stream)
        assert time.monotonic() - start >= 1
        until(mesh.gateway.done)


def test_status_lists_every_service(mesh):
    services = mesh.http.get("/admin/status").json()["services"]
    assert [service["role"] for service in services] == ["gateway", "vision", "prefill", "decode"]


@pytest.mark.parametrize(("free", "flag"), [("grpc_port", "--port"), ("port", "--grpc-port")])
async def test_a_taken_port_is_found_before_the_model_is_read(mesh, tmp_path, free, flag):
    with pytest.raises(SetupError, match=f"in use.* {flag}"):
        await serve(replace(mesh.settings, model=str(tmp_path), **{free: 0}))


def test_the_gateway_imports_neither_torch_nor_transformers():
    code = "import sys, gateway.service; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
