"""Tests workers of different parallel sizes in one mesh, and one worker on two hosts."""

import base64
import contextlib
import io
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from daybreak_core.mesh.addresses import check_port
from testkit.engine import random_tokens
from testkit.mesh.hosts import Hosts, needs_namespaces
from testkit.mesh.processes import COMMAND, Mesh, Server, alive, daybreak, eventually
from testkit.parallel import flags

pytestmark = pytest.mark.long

EXACT = ("--quantization", "none", "--dtype", "float32", "--threads", 1)
PROMPT = random_tokens(300)
GREEDY = {"max_tokens": 40, "temperature": 0}


@pytest.fixture(scope="module")
def kimi(checkpoint, tmp_path_factory):
    return checkpoint("kimi_k31"), "--cache-dir", tmp_path_factory.mktemp("packed"), *EXACT


@pytest.fixture(scope="module")
def expected(kimi):
    with Mesh(*kimi, "--prefill", 0) as mesh:
        return mesh.complete(PROMPT, **GREEDY)["choices"][0]


@pytest.mark.parametrize(
    ("prefill", "decode"), [("tp2 cp2", ""), ("", "tp2 cp2"), ("pp2", ""), ("", "pp2"), ("tp2 ep", "dp2 ep")]
)
def test_a_prefill_worker_feeds_a_decode_worker_of_another_parallel_size(
    kimi, expected, redis_url, prefill, decode
):
    port = check_port("127.0.0.1", 0, "--port")
    roles = {
        "prefill": flags(prefill),
        "decode": flags(decode),
        "gateway": ("--port", port, "--grpc-port", 0),
    }
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(Server(*kimi, "--redis", redis_url, "--role", role, *own))
            for role, own in roles.items()
        ]
        for server in servers:
            server.wait_for("is ready")
        url = f"http://127.0.0.1:{port}"
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))

        def services():
            return http.get("/admin/status").json()["services"]

        eventually(lambda: [s["state"] for s in services()] == ["ready"] * (4 if "dp2" in decode else 3))
        body = {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True} | GREEDY
        assert http.post("/v1/completions", json=body).json()["choices"] == [expected]
        computed = [service["prefilled_tokens"] for service in services()[1:]]
        assert computed[0] == sum(computed) == len(PROMPT)


@pytest.fixture
def hosts():
    with Hosts("first", "second") as hosts:
        yield hosts


@needs_namespaces
def test_one_worker_spans_two_hosts(kimi, expected, hosts):
    shared = (*kimi, *flags("tp2 ep"), "--nnodes", 2, "--master-addr", hosts.address["first"])

    def host(name, *arguments, token="token"):
        return Server(*shared, "--mesh-token", token, *arguments, command=(*hosts.inside(name), *COMMAND))

    with host("first", "--prefill", 0) as first:
        for options, message in (
            ({"token": "other"}, "same --mesh-token"),
            ({}, "--max-num-seqs is 5 there"),
        ):
            with host("second", "--node-rank", 1, "--max-num-seqs", 5, **options) as wrong:
                wrong.wait_for(message)
                assert wrong.process.wait(10) == 1
        with host("second", "--node-rank", 1) as second:
            first.wait_for("Daybreak is ready")
            body = {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True} | GREEDY
            with hosts.on_host("first"):
                reply = httpx.post(
                    "http://127.0.0.1:8000/v1/completions", json=body, trust_env=False, timeout=60
                )
            assert reply.json()["choices"] == [expected]

            (own,) = [p for p in first.descendants() if "daybreak_engine.executor.rank" in p.cmdline()]
            (other,) = second.descendants()
            own.send_signal(signal.SIGKILL)
            assert second.process.wait(5) == 1
            assert not alive([other])
            assert "Traceback" not in first.output + second.output


def test_a_pipeline_takes_images_and_drafts(checkpoint, tmp_path):
    Image.effect_noise((200, 200), 50).convert("RGB").save(file := io.BytesIO(), "PNG")
    image = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    content = [{"type": "text", "text": "a b c " * 40}, {"type": "image_url", "image_url": image}]
    body = {"messages": [{"role": "user", "content": content}], "ignore_eos": True, "return_token_ids": True}
    speculating = ("--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}')
    replies = []
    for own in ((), (*flags("pp2"), *speculating)):
        with Mesh(checkpoint("idefics3"), "--cache-dir", tmp_path, *EXACT, "--prefill", 0, *own) as mesh:
            replies.append(mesh.http.post("/v1/chat/completions", json=body | GREEDY).json()["choices"])
            assert bool(mesh.total("guessed_tokens")) == bool(own)
    assert replies[0] == replies[1]


def test_replicas_drain_together_and_their_streams_go_on(kimi, expected):
    with Mesh(*kimi, "--prefill", 0, *flags("dp2 ep")) as mesh, ThreadPoolExecutor() as threads:
        streams = [threads.submit(mesh.complete, PROMPT, **GREEDY) for _ in range(4)]
        eventually(lambda: mesh.total("decoded_tokens"))
        assert daybreak("drain", mesh.services("decode")[0]["id"], "--url", mesh.url).returncode == 0
        assert [stream.result()["choices"] for stream in streams] == [[expected]] * 4
        assert "Traceback" not in mesh.output
