"""Tests how the gateway sends the inputs that choices share, and the cache salt."""

import grpc
import numpy as np
import pytest
import redis

from kvstore.frame import FrameKind
from kvstore.index import set_name
from kvstore.keys import KeyChain, embeddings_key, salt_digest
from tests.gateway.scripted import until
from tests.gateway.streaming.test_resume import STREAM, joined, read_events

LONG = "x" * 3000


def complete(mesh, **body):
    return mesh.http.post("/v1/completions", json=body).raise_for_status().json()


@pytest.mark.parametrize("status", [grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE])
def test_choices_with_a_shared_prompt_fail_over(mesh, status):
    expected = complete(mesh, prompt=LONG, n=3)["choices"]
    mesh.script.faults["decode"] = [(2, status)]
    assert complete(mesh, prompt=LONG, n=3)["choices"] == expected
    assert all(request.sequence.shared_prompt for request in mesh.script.requests("decode"))


def test_a_worker_that_dies_is_replaced_by_one_that_is_sent_the_prompt(bare_mesh):
    first = bare_mesh.add("decode")
    bare_mesh.script.hangs["decode"] = 2
    stream = bare_mesh.client.generate_stream(LONG, n=2)
    deltas = [next(stream)]
    until(lambda: len(bare_mesh.script.calls) == 2)
    bare_mesh.script.hangs.clear()
    second = bare_mesh.add("decode")
    bare_mesh.cancel(first.task)
    deltas += stream
    assert "".join(delta.text for delta in deltas if delta.index == 0) == "Hello there"
    assert len(second.held) == 1


def test_routing_looks_a_prompt_up_under_its_salt(bare_mesh, shared_redis):
    workers = [bare_mesh.add("decode", block_bytes=10**7) for _ in range(2)]
    for worker, salt in zip(workers, ("", "ann"), strict=True):
        complete(bare_mesh, prompt="a")
        chain = KeyChain(b"\x01", "default", cache_salt=salt_digest(salt))
        chain.extend(np.array([*b"x" * 320], np.int32))
        with redis.from_url(shared_redis) as store:
            store.sadd(set_name(worker.node.key_prefix, worker.node.id), *map(FrameKind.BLOCK.of, chain.keys))
    for salt, holder in [("ann", workers[1])] * 2 + [("", workers[0])] * 2:
        complete(bare_mesh, prompt="x" * 330, add_special_tokens=False, cache_salt=salt)
        assert bare_mesh.script.calls[-1][0] is holder


def test_no_tenant_and_salt_can_imitate_another_pair():
    pairs = [("ab", ""), ("a", "b"), ("", "ab"), ("b", "a"), ("a", "b\0")]
    tokens = np.zeros(1, np.int32)
    assert len({KeyChain(b"f", t, cache_salt=salt_digest(s)).tail_key(tokens) for t, s in pairs}) == len(
        pairs
    )
    assert len({embeddings_key(b"f", t, b"d", salt_digest(s)) for t, s in pairs}) == len(pairs)


def test_a_journal_keeps_a_prompts_log_probabilities_once(mesh, shared_redis):
    def journal_size(n):
        body = {"prompt": "x" * 200, "echo": True, "logprobs": 5, "max_tokens": 1, "n": n} | STREAM
        whole = read_events(mesh.http.post("/v1/completions", json=body))
        name = whole[0][1]["id"]
        assert joined(read_events(mesh.http.get(f"/v1/streams/{name}"))) == joined(whole)
        with redis.from_url(shared_redis) as store:
            [key] = store.keys(f"*:stream:default:{name.partition('-')[2]}")
            return sum(map(len, store.lrange(key, 0, -1)))

    assert journal_size(4) < 1.2 * journal_size(1)
