"""A quota is charged as replies grow."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.gateway.scripted import ScriptedMesh, until
from tests.gateway.test_tenants import ask, entry


@pytest.fixture
def start(folder, redis_url, tmp_path):
    def start(tokens_per_minute):
        terms = f"version = 1\n[tenants.ann]\ntokens_per_minute = {tokens_per_minute}\n"
        (keys := tmp_path / "keys.toml").write_text(terms + entry("ann") + entry("bob"))
        return ScriptedMesh(folder, redis_url, api_keys_file=keys, api_key="operator")

    return start


def test_replies_without_max_tokens_stop_growing_when_the_quota_is_spent(start):
    with start(3000) as mesh, ThreadPoolExecutor() as pool:
        mesh.add("decode")
        mesh.script.token_seconds = 0.002
        began = time.monotonic()
        replies = [pool.submit(ask, mesh, "ann", ignore_eos=True, timeout=4) for _ in range(4)]
        until(lambda: mesh.metric("generation_tokens_total") > 2500)
        until(lambda: not mesh.open_calls())
        assert ask(mesh, "ann", max_tokens=100).status_code == 429
        assert ask(mesh, "bob").status_code == 200
        assert [reply.result().status_code for reply in replies] == [408] * 4
        refill = 3000 / 60 * (time.monotonic() - began)
        assert mesh.metric("generation_tokens_total") < 3000 + refill + 4 * 256


def test_a_throttled_reply_goes_on_with_the_same_tokens(start, redis_url):
    fields = {"prompt": "a" * 3700, "ignore_eos": True, "return_token_ids": True}  # 396 tokens fit after it.
    with start(12_000) as mesh, redis.from_url(redis_url) as store:
        mesh.add("decode")
        expected = ask(mesh, "bob", **fields).json()["choices"]
        ask(mesh, "ann", max_tokens=1)
        [key] = store.keys("*quota:ann:tokens")
        store.set(key, time.time() + 60 - (3700 + 256) / 200)  # What is left just covers the advance.
        mesh.script.calls.clear()
        mesh.script.token_seconds = 1e-6
        assert ask(mesh, "ann", **fields).json()["choices"] == expected
        assert len(mesh.script.calls) > 1
