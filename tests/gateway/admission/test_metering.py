"""Tests that a token quota is charged as replies grow, and throttles them when it runs out."""

import contextlib
import json
import time

import pytest
import redis

from gateway.streaming import generation
from tests.gateway.admission.test_tenants import ask, entry
from tests.gateway.requests.test_preparation import abandoned
from tests.gateway.scripted import ScriptedMesh, until


@pytest.fixture
def start(folder, redis_url, tmp_path):
    def start(tokens_per_minute):
        terms = f"version = 1\n[tenants.ann]\ntokens_per_minute = {tokens_per_minute}\n"
        (keys := tmp_path / "keys.toml").write_text(terms + entry("ann") + entry("bob"))
        return ScriptedMesh(folder, redis_url, api_keys_file=keys, api_key="operator")

    return start


def test_replies_without_max_tokens_stop_growing_when_the_quota_is_spent(start):
    body = {"prompt": "a", "ignore_eos": True}
    with start(1500) as mesh, contextlib.ExitStack() as requests:
        mesh.add("decode")
        mesh.script.token_seconds = 0.001
        began = time.monotonic()
        for _ in range(4):
            requests.enter_context(abandoned(mesh, "/v1/completions", body, "ann"))
        until(lambda: mesh.metric("generation_tokens_total") > 1100 and not mesh.open_calls(), seconds=30)
        refill = 1500 / 60 * (time.monotonic() - began)
        assert mesh.metric("generation_tokens_total") < 1500 + refill + 4 * 256
        assert mesh.metric("num_requests_in_flight") == 4
        assert (ask(mesh, "ann", max_tokens=300).status_code, ask(mesh, "bob").status_code) == (429, 200)


def test_a_throttled_reply_goes_on_with_the_same_tokens(start, redis_url):
    fields = {"prompt": "a" * 3700, "ignore_eos": True, "return_token_ids": True}  # 396 tokens fit after it.
    with start(12_000) as mesh, redis.from_url(redis_url) as store:
        mesh.add("decode")
        expected = ask(mesh, "bob", **fields).json()["choices"]
        ask(mesh, "ann", max_tokens=1)
        [key] = store.keys("*quota:ann:tokens")
        store.set(key, time.time() + 60 - (3700 + 256) / 200)  # What is left just covers the advance.
        mesh.script.calls.clear()
        mesh.script.token_seconds = 0.001
        assert ask(mesh, "ann", **fields).json()["choices"] == expected
        assert len(mesh.script.calls) > 1


def stream(mesh, prompt):
    body = {"prompt": prompt, "ignore_eos": True, "stream": True}
    return mesh.http.stream("POST", "/v1/completions", json=body, headers={"Authorization": "Bearer ann"})


def test_a_reply_does_not_wait_for_the_overdraft_that_its_admission_allowed(start):
    with start(2000) as mesh:  # The prompt's overdraft lasts a minute, and 296 tokens fit after it.
        mesh.add("decode")
        mesh.script.token_seconds = 0.001
        began = time.monotonic()
        with stream(mesh, "a" * 3800) as response:
            lines = (line for line in response.iter_lines() if time.monotonic() < began + 30 or pytest.fail())
            assert "data: [DONE]" in lines
        assert mesh.metric("generation_tokens_total") == 296
        assert ask(mesh, "ann", max_tokens=1).status_code == 429


def test_a_throttled_stream_is_kept_alive_and_goes_on_after_a_refund(start, redis_url, monkeypatch):
    monkeypatch.setattr(generation, "PROGRESS_SECONDS", 0.02)
    with start(100_000) as mesh, redis.from_url(redis_url) as store:
        mesh.add("decode")
        mesh.script.token_seconds = 0.002
        with stream(mesh, "a" * 3600) as response:
            [key] = store.keys("*quota:ann:tokens")
            store.set(key, time.time() + 3600)  # As if other gateways had charged an hour's worth.
            lines = response.iter_lines()
            for _ in range(3):
                assert any(line.startswith(": progress ") for line in lines)
            assert mesh.metric("generation_tokens_total") < 496
            store.set(key, time.time())
            until(lambda: mesh.metric("generation_tokens_total") == 496)
            assert "data: [DONE]" in lines


def test_an_unfinished_resumable_stream_pays_only_for_what_it_generated(start, redis_url):
    def owed():  # The quota refills by one token a second.
        return float(store.get(key)) - time.time()

    body = {"prompt": "a", "ignore_eos": True, "max_tokens": 50, "stream": True, "resumable": True}
    headers = {"Authorization": "Bearer ann"}
    with start(60) as mesh, redis.from_url(redis_url) as store:
        mesh.add("decode")
        mesh.script.hangs["decode"] = 3
        with mesh.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            name = json.loads(next(response.iter_lines()).removeprefix("data: "))["id"]
        [key] = store.keys("*quota:ann:tokens")
        until(lambda: owed() <= 4)
        mesh.script.hangs.clear()
        assert mesh.http.get(f"/v1/streams/{name}", headers=headers).text.endswith("[DONE]\n\n")
        until(lambda: owed() > 35)
        assert owed() <= 53
