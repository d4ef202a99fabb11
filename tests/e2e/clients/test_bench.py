"""Tests `daybreak bench` against real meshes, one of which uses speculative decoding."""

import json

import pytest
from PIL import Image

from testkit.mesh.processes import daybreak

SPECULATIVE = ("--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}')


@pytest.fixture(scope="module")
def plain(start_mesh, checkpoint):
    with start_mesh(checkpoint("llama"), "--prefill", 0, api_key="secret") as mesh:
        yield mesh


@pytest.fixture(scope="module")
def speculative(start_mesh, checkpoint):
    with start_mesh(checkpoint("llama"), *SPECULATIVE) as mesh:
        yield mesh


def test_two_servers_are_compared_in_alternating_rounds(plain, speculative, tmp_path):
    servers = ("--url", f"{plain.url}/v1", "--api-key", "secret", "--against", speculative.url)
    work = (
        "--num-prompts",
        3,
        "--input-len",
        9,
        "--output-len",
        12,
        "--rounds",
        2,
        "--chat",
        "--goodput",
        "ttft:0",
    )
    done = daybreak("bench", *servers, *work, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    assert done.returncode == 0, done.stderr
    assert "Advantage" in done.stdout
    first, second = json.loads((tmp_path / "out.json").read_text())["servers"]
    assert [(server["completed"], server["output_tokens"]) for server in (first, second)] == [(6, 72)] * 2
    assert first["prompt_tokens"] == second["prompt_tokens"]
    assert first["figures"]["goodput"] == 0 < first["figures"]["requests_per_second"]
    assert Image.open(tmp_path / "out.png").width > 1000


def test_a_mesh_with_speculative_decoding_gives_the_same_reply(plain, speculative):
    fields = {"max_tokens": 80, "seed": 1, "logprobs": 1, "logit_bias": {"65": 30, "66": 30}}
    assert speculative.complete("ABAB", **fields)["choices"] == plain.complete("ABAB", **fields)["choices"]
    assert 0 < speculative.total("confirmed_tokens") < speculative.total("guessed_tokens")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--api-key", "wrong"), "HTTP 401"),
        (("--model", "absent"), "HTTP 404"),
        (("--input-len", 5000, "--num-prompts", 2), "Requests failed"),
        (("--goodput", "fast"), "ttft:500"),
        (("--plot", "plot.gif"), ".png"),
        (("--json", "/absent/out.json"), "Cannot write --json"),
        (("--against", "ftp://127.0.0.1"), "--against"),
    ],
)
def test_an_error_names_its_cause(plain, flags, message):
    done = daybreak("bench", "--url", plain.url, "--api-key", "secret", *flags)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert message in " ".join(done.stderr.split())
