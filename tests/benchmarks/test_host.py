"""Runs the benchmarks of the host's work on small loads."""

import importlib
import pkgutil
from dataclasses import replace

import pytest

import benchmarks
from benchmarks.host import overhead, simulated_card
from benchmarks.host.client import STREAMED, Arrivals, post
from testkit.checkpoints.minimal import FIRST_WORD, write_minimal_llama
from testkit.mesh.processes import Mesh


@pytest.mark.long
@pytest.mark.parametrize(
    "module", [each.name for each in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_every_benchmark_imports_and_describes_itself(module):
    assert importlib.import_module(module).__doc__


@pytest.mark.long
async def test_every_overhead_workload_runs(tmp_path):
    model = write_minimal_llama(tmp_path / "model", 512)
    with Mesh(model, *overhead.FLAGS, "--cache-dir", tmp_path) as mesh:
        for workload in overhead.WORKLOADS.values():
            figures = await overhead.measure(mesh, replace(workload, clients=4))
            by_process = {name: figures[name] for name in figures.keys() - overhead.COLUMNS.keys()}
            assert by_process.keys() >= {"launcher", "redis", "gateway", "prefill", "decode"}
            assert figures["us_per_token"] == pytest.approx(sum(by_process.values()))
        with pytest.raises(RuntimeError, match="not whole"):
            await post(mesh.url, "/v1/completions", {"prompt": [], "max_tokens": 4})


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
async def test_the_mesh_serves_from_a_simulated_card(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(simulated_card, "VOCAB_SIZE", 4096)
    monkeypatch.setattr(simulated_card, "SETTLE_SECONDS", 0)
    model = simulated_card.write_model(tmp_path)
    with simulated_card.start_mesh(model, 4, "--tensor-parallel-size", ranks) as mesh:
        (worker,) = mesh.services("decode")
        before = len(mesh.steps(worker["pid"]))
        replies = [mesh.complete([300] * 40, seed=seed, max_tokens=16)["choices"][0] for seed in (1, 1, 2)]
        first, again, other = (reply["token_ids"] for reply in replies)
        assert first == again != other and len(set(first)) > 12 and min(first) >= FIRST_WORD
        assert (
            len(mesh.steps(worker["pid"])) - before >= 3 * 15
        )  # The prefill worker samples the first token.

        arrivals, body = Arrivals(), {"prompt": [300], "max_tokens": 16, **STREAMED}
        await post(mesh.url, "/v1/completions", body, arrivals.listener())
        assert (arrivals.decoding, arrivals.tokens) == (1, 16)

        case = simulated_card.Case(4, prompt_tokens=200, reply_tokens=range(20, 40))
        result = await simulated_card.measure(mesh, case, 1)
        assert 0 < result.busy_share <= 1 and result.tokens_per_second > 0
        assert ("decode rank 1" in result.cpu_shares) == (ranks == 2)
        mesh.wait_until_idle()
        assert "Traceback" not in mesh.output
