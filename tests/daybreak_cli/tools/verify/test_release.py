"""Tests `daybreak verify --release` and `--url` as real processes."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from daybreak_core.hub.source import locate
from testkit.golden.kimi import write_kimi_golden
from testkit.mesh.cluster import KEY, Cluster
from testkit.mesh.processes import COMMAND, GRANITE, Mesh, alive, environment, eventually
from tests.daybreak_cli.tools.verify.test_command import rewrite

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

GATE = ["Single worker", "Parallel", "Split mesh", "Load", "Fault injection"]


def verify(*words, cwd):
    line = [*COMMAND, "verify", *map(str, words), "--json"]
    result = subprocess.run(line, env=environment(), cwd=cwd, stdout=subprocess.PIPE, stderr=sys.__stderr__)
    report = json.loads(result.stdout)
    assert result.returncode == {"passed": 0, "failed": 1, "incomplete": 3}[report["result"]]
    print(report["conclusion"], {stage["name"]: round(stage["seconds"]) for stage in report["stages"]})
    return report


def assert_whole_gate_passed(report, folder):
    assert report["passed"] and [stage["name"] for stage in report["stages"]][-5:] == GATE
    assert all(check["verdict"] == "ok" for stage in report["stages"][-5:] for check in stage["checks"])
    assert "decode drained" in (folder / "daybreak-release.html").read_text()


def test_kimi_passes_and_a_damaged_copy_fails(checkpoint, tmp_path):
    folder = checkpoint("kimi_k31")
    flags = "--release", "--golden", write_kimi_golden(folder, tmp_path / "golden"), "--cache-dir", tmp_path
    assert_whole_gate_passed(verify(folder, *flags, cwd=tmp_path), tmp_path)

    copy, name = shutil.copytree(folder, tmp_path / "copy"), "language_model.model.layers.5.self_attn.o_norm"
    rewrite(copy / "model.safetensors", lambda tensors: tensors[f"{name}.weight"][7].mul_(1.01))
    report = verify(copy, *flags, cwd=tmp_path)
    assert name in report["conclusion"] and report["not_run"] == GATE
    assert [each["point"] for each in report["divergences"]] == [f"{name}.output"]


def test_granite_passes_and_a_damaged_copy_fails(tmp_path):
    """Only perplexity can reveal this damage: there is no golden file, and transformers loads it too."""
    assert_whole_gate_passed(verify(GRANITE, "--release", cwd=tmp_path), tmp_path)

    copy = shutil.copytree(locate(GRANITE), tmp_path / "copy")
    rewrite(
        copy / "model.safetensors", lambda tensors: tensors["model.layers.0.self_attn.o_proj.weight"].neg_()
    )
    report = verify(copy, "--release", "--cache-dir", copy, cwd=tmp_path)
    shutil.rmtree(copy)
    assert "(perplexity)" in report["conclusion"] and not report["divergences"]


def test_the_gate_continues_after_a_skipped_check_and_is_incomplete(checkpoint, tmp_path):
    """No prompt fills a KV block in so short a context, so the cache cannot be checked."""
    flags = "--release", "--max-model-len", 24, "--cache-dir", tmp_path
    report = verify(checkpoint("llama"), *flags, cwd=tmp_path)
    assert not report["passed"] and report["conclusion"].startswith("INCOMPLETE"), report["conclusion"]
    assert [stage["name"] for stage in report["stages"]][-5:] == GATE


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_gate(checkpoint, tmp_path, ending):
    line = [*COMMAND, "verify", checkpoint("kimi_k3", long=True), "--release", "--cache-dir", tmp_path]
    with subprocess.Popen(line, env=environment(), cwd=tmp_path, stderr=subprocess.PIPE, text=True) as gate:
        try:  # The launcher, Redis, and three services.
            eventually(lambda: len(psutil.Process(gate.pid).children(recursive=True)) >= 5, 300)
            descendants = psutil.Process(gate.pid).children(recursive=True)
        finally:
            gate.send_signal(ending)
        assert "Traceback" not in gate.communicate(timeout=60)[1] and gate.returncode
    eventually(lambda: not alive(descendants), 60 if ending == signal.SIGKILL else 1)


def test_a_live_mesh_is_compared_with_itself_and_with_a_golden_file(checkpoint, tmp_path):
    other = shutil.copytree(checkpoint("llama"), tmp_path / "other")
    rewrite(other / "model.safetensors", lambda tensors: tensors["model.norm.weight"].neg_())
    for name, folder in (("right", checkpoint("llama")), ("wrong", other)):
        assert verify(folder, "--save-golden", name, "--cache-dir", tmp_path, cwd=tmp_path)["passed"]
    with Mesh(checkpoint("llama"), "--decode", 2, "--cache-dir", tmp_path, api_key="key") as mesh:
        flags = "--url", mesh.url, "--api-key", "key", "--golden"
        right, wrong = (verify(*flags, name, cwd=tmp_path) for name in ("right", "wrong"))
    assert right["passed"] and len(right["stages"][0]["tables"][0]["rows"]) == 3
    assert "(reference)" in wrong["conclusion"]


async def test_each_vision_worker_of_a_live_mesh_is_tried(checkpoint, tmp_path):
    roles, folder = {"gateway": 1, "vision": 3, "decode": 1}, checkpoint("kimi_k3", long=True)
    async with Cluster(folder, tmp_path, roles, step_seconds=0, cache_dir=tmp_path, threads=1) as cluster:
        url = f"http://127.0.0.1:{cluster.of('gateway')[0].settings.port}"
        report = await asyncio.to_thread(verify, "--url", url, "--api-key", KEY, cwd=tmp_path)
    assert report["passed"] and not report["skipped"]
    assert report["stages"][0]["checks"][-1]["name"] == "vision"
