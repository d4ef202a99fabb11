"""Checks what requests and their choices share on real workers, and what a cache salt keeps separate."""

import contextlib
import json
import random
import threading
import time

import httpx
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from testkit.checkpoints import VOCAB_SIZE, write_checkpoint
from testkit.mesh.processes import eventually
from tests.gateway.conftest import image_part, png, user

WIDE_VOCAB = 128 * VOCAB_SIZE
MIB = 2**20


@pytest.fixture(scope="module")
def mesh(start_mesh, tmp_path_factory):
    """Serve a tiny vision model that has a realistic vocabulary size and context length."""
    folder = write_checkpoint("idefics3", tmp_path_factory.mktemp("wide"))
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    config["text_config"] |= {"vocab_size": WIDE_VOCAB, "max_position_embeddings": 2**18}
    for name in [name for name in tensors if "embed_tokens" in name or "lm_head" in name]:
        tensors[name] = np.tile(tensors[name], (WIDE_VOCAB // VOCAB_SIZE, 1))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with start_mesh(folder) as mesh:
        yield mesh


def prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def chat(mesh, content, **fields):
    body = {"messages": user(content), "max_tokens": 4, "seed": 1, "logprobs": True} | fields
    return mesh.http.post("/v1/chat/completions", json=body).raise_for_status().json()


@contextlib.contextmanager
def peak_growth(mesh):
    """Yield a dict that tracks each server process's peak growth in resident bytes during the block."""
    processes = [psutil.Process(mesh.process.pid), *mesh.descendants()]
    before = {process: process.memory_info().rss for process in processes}
    growth, finished = dict.fromkeys(processes, 0), threading.Event()

    def watch():
        while not finished.wait(0.02):
            for process in processes:
                growth[process] = max(growth[process], process.memory_info().rss - before[process])

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        finished.set()
        watcher.join()
        print(sorted(size // MIB for size in growth.values()))


@pytest.mark.parametrize(("length", "n"), [(100, 1), (2100, 2)], ids=["alone", "shared"])
def test_a_prefix_is_a_hit_only_under_the_same_salt(mesh, length, n):
    salts = [None, "ann", "bob", "ann ", "\ud800", "\ud801"]

    def ask(salt):
        body = {"prompt": prompt(length, length), "max_tokens": 2, "seed": 1, "n": n, "cache_salt": salt}
        return mesh.http.post("/v1/completions", content=json.dumps(body)).raise_for_status().json()

    cold, warm = ([ask(salt) for salt in salts] for _ in range(2))
    full_blocks = (length - 1) // 32 * 32
    if n == 1:  # Of two choices, either may be the one that computes the prompt.
        assert list(map(cached_tokens, cold)) == [0] * len(salts)
    assert list(map(cached_tokens, warm)) == [full_blocks] * len(salts)
    assert all(reply["choices"] == cold[0]["choices"] for reply in cold + warm)
    before = mesh.total("prefilled_tokens")
    ask("new")
    assert length <= mesh.total("prefilled_tokens") - before < length + 32 * n


def test_an_image_is_a_hit_only_under_the_same_salt(mesh):
    content = [image_part(png("green")), {"type": "text", "text": "What is it? " * 5}]
    first, other, again = (chat(mesh, content, cache_salt=salt) for salt in ("ann", "bob", "ann"))
    assert (cached_tokens(first), cached_tokens(other)) == (0, 0) and cached_tokens(again) > 0
    assert first["choices"] == other["choices"] == again["choices"]


def test_choices_that_share_their_inputs_get_the_tokens_of_choices_that_do_not(mesh):
    content = [{"type": "text", "text": "x" * 2100}, image_part(png("blue"))]
    fields = {
        "logit_bias": {str(token): -100 for token in range(ord("n"), 2000) if token != ord("z")},
        "guided_regex": "[a-z]{12}",
        "stop_token_ids": list(range(3000, 6000)),
        "max_tokens": 12,
    }
    together = chat(mesh, content, n=3, **fields)["choices"]
    assert together[0] == chat(mesh, content, **fields)["choices"][0]
    texts = {choice["message"]["content"] for choice in together}
    assert len(texts) == 3 and set("".join(texts)) <= set("abcdefghijklmz")


def test_choices_share_one_logit_bias(mesh):
    bias = {str(token): -100 for token in range(WIDE_VOCAB) if token != 7}
    mesh.complete([1], logit_bias=bias)
    with peak_growth(mesh) as growth:
        reply = mesh.complete([1], logit_bias=bias, stop_token_ids=list(range(8, 4000)), n=256, max_tokens=2)
    assert [choice["token_ids"] for choice in reply["choices"]] == [[7, 7]] * 256
    assert max(growth.values()) < 80 * MIB


def test_choices_share_one_long_prompt(mesh):
    body = {"prompt": prompt(200_000), "n": 64, "max_tokens": 2, "stream": True}
    with (
        peak_growth(mesh) as growth,
        httpx.Client(base_url=mesh.url, trust_env=False, timeout=60) as client,
        client.stream("POST", "/v1/completions", json=body) as response,
    ):
        assert response.status_code == 200
        eventually(lambda: mesh.total("running") + mesh.total("waiting") >= 2 * min(body["n"], 16))
        time.sleep(0.5)
    assert max(growth.values()) < 80 * MIB
    mesh.wait_until_idle()
