"""Checks that prefill and decode run in separate processes, and that the split never changes a reply."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from daybreak_cli.launcher.private_redis import PrivateRedis
from testkit.mesh.processes import Server, daybreak, eventually

SAMPLED = {"max_tokens": 96, "temperature": 0.9, "top_p": 0.95, "presence_penalty": 0.3, "logprobs": 2}
# The tiny model stores 512 bytes a token, so this holds 640 tokens: about three of the 17 requests.
TINY_POOL = ("--kv-cache-memory-bytes", 640 * 512)


def prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def outcome(reply):
    [choice] = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def seeded(mesh, seed):
    return mesh.complete(prompt(seed, 100 + seed), seed=seed, **SAMPLED)


def together(mesh):
    """Send all 17 seeded requests at once, and return each one's tokens and logprobs."""
    with ThreadPoolExecutor(17) as pool:
        return list(pool.map(lambda seed: outcome(seeded(mesh, seed)), range(17)))


@pytest.fixture(scope="module")
def shared_redis():
    with PrivateRedis() as server:
        yield server.url


@pytest.fixture(scope="module")
def mesh(start_mesh, checkpoint, shared_redis):
    with start_mesh(checkpoint("granitemoe"), "--redis", shared_redis) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def alone(mesh):
    """Return the tokens and logprobs of each seeded request, run by itself with nothing cached."""
    replies = [seeded(mesh, seed) for seed in range(17)]
    assert not any(map(cached_tokens, replies))
    return [outcome(reply) for reply in replies]


def test_a_reply_is_the_same_warm_and_among_others(mesh, alone):
    warm = seeded(mesh, 0)
    assert cached_tokens(warm) == 96
    assert outcome(warm) == alone[0]
    assert outcome(mesh.complete(prompt(0, 100), seed=1, **SAMPLED)) != alone[0]
    assert together(mesh) == alone
    mesh.wait_until_idle()


def test_a_reply_is_the_same_eager_and_unsplit(start_mesh, checkpoint, alone):
    flags = ("--enforce-eager", "--prefill", 0, "--threads", 1, "--max-num-batched-tokens", 70)
    with start_mesh(checkpoint("granitemoe"), *flags) as mesh:
        assert [service["role"] for service in mesh.services()] == ["gateway", "decode"]
        assert together(mesh) == alone


def test_a_reply_is_the_same_after_preemption(start_mesh, checkpoint, alone):
    with start_mesh(checkpoint("granitemoe"), *TINY_POOL) as mesh:
        assert together(mesh) == alone
        assert mesh.total("preemptions") > 0
        assert mesh.http.get("/v1/models").json()["data"][0]["max_model_len"] == 640
        too_long = mesh.http.post("/v1/completions", json={"prompt": prompt(0, 630), "max_tokens": 20})
        assert too_long.json()["error"]["code"] == "context_length_exceeded"
        mesh.wait_until_idle()


def test_decode_computes_no_prompt_and_a_later_prefill_worker_finds_it_cached(
    mesh, checkpoint, cache, shared_redis
):
    def status():
        services = json.loads(daybreak("status", "--json", "--url", f"{mesh.url}/v1").stdout)["services"]
        return {service["role"]: service for service in services}

    before, first = status(), mesh.complete(prompt("long", 1000), temperature=0)
    mesh.wait_until_idle()
    after = status()

    def gained(role, counter):
        return after[role][counter] - before[role][counter]

    assert (gained("prefill", "prefilled_tokens"), gained("decode", "prefilled_tokens")) == (1000, 0)
    assert gained("decode", "kv_bytes_received") >= 1000 * 512
    assert gained("prefill", "kv_bytes_sent") == gained("decode", "kv_bytes_received")
    assert (gained("decode", "decoded_tokens"), cached_tokens(first)) == (7, 0)
    assert len({service["pid"] for service in after.values()}) == 3

    with Server(checkpoint("granitemoe"), *cache, "--role", "prefill", "--redis", shared_redis) as later:
        later.wait_for("is ready")

        def served_by_the_later_worker():
            reply = mesh.complete(prompt("long", 1000), temperature=0)
            assert (cached_tokens(reply), reply["choices"]) == (992, first["choices"])
            workers = mesh.services("prefill")
            return [
                entry for entry in workers if entry["pid"] == later.process.pid and entry.get("cached_tokens")
            ]

        [entry] = eventually(served_by_the_later_worker)
        assert (entry["cached_tokens"], entry["prefilled_tokens"]) == (992, 8)
        assert entry["kv_bytes_received"] >= 992 * 512
    assert later.process.returncode == 0
    eventually(lambda: len(mesh.services("prefill")) == 1, seconds=2)
