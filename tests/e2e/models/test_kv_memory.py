"""Tests the int8 KV cache and `--latent-pool-dir` in a disaggregated mesh."""

import psutil
import pytest

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import make_engine, make_runner, random_tokens
from testkit.mesh.processes import FREE_PORTS, Mesh, daybreak, eventually

pytestmark = pytest.mark.long


def is_replaced(mesh, dead):
    return [(service["state"], service["pid"] == dead) for service in mesh.services("decode")] == [
        ("ready", False)
    ]


def test_int8_latents_are_served_from_files_that_vanish_with_their_workers(checkpoint, tmp_path):
    model, folder, prompt = checkpoint("kimi_k31"), tmp_path / "latents", random_tokens(300)
    alone = make_engine(model, kv_cache_dtype="int8")
    (expected,) = alone.generate([EngineCoreRequest(prompt, SamplingParams(8, logprobs=0))])
    flags = ("--kv-cache-dtype", "int8", "--latent-pool-dir", folder, "--kv-cache-memory-bytes", "64M")
    with Mesh(model, "--cache-dir", tmp_path / "cache", *flags) as mesh:
        for _ in range(2):  # The second round runs on a restarted decode worker.
            (choice,) = mesh.complete(prompt, temperature=0, logprobs=0)["choices"]
            assert choice["token_ids"] == expected.token_ids
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(
                [e.logprob for e in expected.logprobs]
            )
            (decode,) = mesh.services("decode")
            assert decode["prefilled_tokens"] == 0
            process = psutil.Process(decode["pid"])
            assert any(area.path.startswith(f"{folder}/") for area in process.memory_maps())
            process.kill()
            eventually(lambda dead=process.pid: is_replaced(mesh, dead))
            assert not list(folder.iterdir())


def test_int8_blocks_come_back_from_disk_only_for_int8_workers(checkpoint, tmp_path):
    model, replies = checkpoint("granitemoe", real_heads=True), []
    flags = (model, "--cache-dir", tmp_path, "--kv-dir", tmp_path / "kv")
    stored = 6 * make_runner(model, kv_cache_dtype="int8").block_bytes
    for dtype in ("int8", "int8", "auto"):
        with Mesh(*flags, "--kv-cache-dtype", dtype) as mesh:
            replies.append(mesh.complete(random_tokens(200), temperature=0, logprobs=0))
            eventually(lambda: mesh.total("kv_disk_bytes") >= stored)
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 192, 0]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_a_dense_model_refuses_the_file_before_anything_starts(checkpoint, tmp_path):
    result = daybreak("serve", checkpoint("llama"), "--latent-pool-dir", tmp_path, *FREE_PORTS)
    assert result.returncode and "--latent-pool-dir is for models with sparse attention" in result.stderr
    assert "Traceback" not in result.stderr
