"""Tests the Ascend backend's graphs, streams and memory, and its start-up errors when no NPU is usable."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from daybreak_core.errors import SetupError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.backends.ascend import device
from daybreak_engine.backends.ascend.backend import AscendBackend
from daybreak_engine.engine import EngineCore
from daybreak_engine.probe import switch_off
from daybreak_engine.runner.forward import PipelineStage
from daybreak_engine.runner.persistent_batch import step_of
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import random_tokens
from testkit.mesh.processes import environment
from tests.daybreak_engine.backends.ascend.check.runtime import MIB, Graph
from tests.daybreak_engine.backends.ascend.check.wheel import import_torch_npu, unpacked
from tests.daybreak_engine.backends.ascend.helpers import (
    DECODE,
    LIMITS,
    PREFILL,
    Sequences,
    errors,
    runner_on,
)

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("no_probe")]


@pytest.fixture
def llama(real_heads):
    return real_heads("llama")


@pytest.mark.parametrize(
    "family", ["llama", "granitemoe", "kimi_k3", pytest.param("glm5_next", marks=pytest.mark.long)]
)
def test_a_replay_equals_the_eager_step(npu, real_heads, family):
    folder = real_heads(family)
    runners = [runner_on("npu", folder, enforce_eager=eager, max_num_batched_tokens=8) for eager in (0, 1)]
    steps = [(2, 1), *[(1, 1)] * 4]
    assert torch.equal(*(Sequences(runner, 2).run(steps) for runner in runners))
    assert npu.counts["replays"] == 4


def test_a_replay_without_updated_lengths_gives_wrong_results(npu, llama, monkeypatch):
    update = Graph.update
    monkeypatch.setattr(Graph, "update", lambda self, cpu_update_input: update(self, [{}]))
    rows = errors(*(Sequences(runner_on(d, llama)).run(PREFILL + DECODE) for d in ("npu", "reference")))
    assert rows[-3:].max() > 0.3


def test_batch_sizes_share_graphs_and_padding_changes_no_result(npu, llama):
    steps = [(1,) * count + (0,) * (11 - count) for count in (*range(11, 0, -1), 11)]
    options = {"max_num_seqs": 12, "quantization": "none"}
    rows = errors(*(Sequences(runner_on(d, llama, **options), 11).run(steps) for d in ("npu", "reference")))
    assert rows.max() < 0.02
    # For 12, 8, 4, 2 and 1 sequences, there is a forward pass and each variant of sampling.
    graphs = 5 * (1 + len(AscendBackend.sampling_variants))
    assert (npu.counts["captures"], npu.counts["replays"]) == (graphs, len(steps))


def test_without_graphs_steps_of_equal_lengths_keep_to_their_own_pages(npu, llama, monkeypatch):
    monkeypatch.setattr(
        "daybreak_engine.weights.loader.check_operators", lambda ops, *_: switch_off(ops, "capture_graph")
    )
    steps = [(5, 5), (1, 0), (0, 1), (1, 1)]
    runners = [runner_on(device, llama, quantization="none") for device in ("npu", "reference")]
    assert errors(*(Sequences(runner, 2).run(steps) for runner in runners)).max() < 0.02
    assert npu.counts["captures"] == 0


def test_steps_with_draft_tokens_are_eager(npu, llama):
    def run(runner):
        sequences = Sequences(runner, 2)
        steps = [(5, 5), (3, 1), (1, 3)]
        return torch.cat([runner.logits(sequences.chunks(step), are_drafts=True) for step in steps])

    options = {"quantization": "none", "max_num_seqs": 2, "speculative_config": Speculation(2, 2, 4)}
    assert errors(*(run(runner_on(d, llama, **options)) for d in ("npu", "reference"))).max() < 0.02
    assert npu.counts["captures"] and not npu.counts["replays"]


def test_a_failed_capture_leaves_steps_eager_and_right(npu, llama, caplog):
    npu.refuses_captures = True
    runners = [runner_on("npu", llama, enforce_eager=eager) for eager in (False, True)]
    assert torch.equal(*(Sequences(runner, 2).run([(9, 3), (1, 1), (1, 1), (1, 0)]) for runner in runners))
    assert (npu.counts["captures"], npu.counts["replays"]) == (1, 0)
    assert (
        "run eagerly, which is slower, because a capture failed with RuntimeError('error 207008')"
        in caplog.text
    )
    assert runners[0].fallbacks[-1].startswith("capture_graph (a capture failed")
    assert npu.current_stream.name == "main" and _get_current_dispatch_mode() is None


def test_sequences_that_share_more_pages_than_the_pool_has_are_served(npu, llama):
    """The prompts share two pages and diverge inside the third, from which one block is copied."""
    prompts = [random_tokens(300) + random_tokens(5, seed) for seed in range(1, 5)]
    requests = [EngineCoreRequest(prompt, SamplingParams(4, logprobs=0)) for prompt in prompts]
    runner = runner_on("npu", llama, kv_cache_memory_bytes=7 * 128 * 2048)
    assert runner.num_pages == 7
    replies = EngineCore(runner, **LIMITS).generate(requests)
    assert [reply.cached_tokens for reply in replies] == [0, 288, 288, 288]
    reference = EngineCore(runner_on("reference", llama, quantization="none"), **LIMITS)
    for prompt, reply in zip(prompts, replies, strict=True):
        [scored] = reference.generate(
            [EngineCoreRequest(prompt + reply.token_ids, SamplingParams(1, prompt_logprobs=0))]
        )
        expected = [entry.logprob for entry in scored.prompt_logprobs[-4:]]
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=0.05)


def test_state_is_copied_on_the_second_stream_from_any_thread(npu, checkpoint):
    runner, streams = runner_on("npu", checkpoint("kimi_k31", long=True), max_num_batched_tokens=40), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.clone.default, torch.ops.aten.copy_.default):
                streams.add(npu.current_stream.name)
            return func(*args, **(kwargs or {}))

    def move():
        with Watch():
            block, state_checkpoint = runner.kv.read_block(1, 0, 32), runner.kv.read_slot(0)
            runner.kv.write_block(2, 3, block)
            runner.kv.write_slot(1, state_checkpoint)
            assert any(block) and (runner.kv.read_block(2, 3, 32), runner.kv.read_slot(1)) == (
                block,
                state_checkpoint,
            )

    wait = runner.start(step_of(Sequences(runner, 1).chunks([40])))
    npu.streams.waits.clear()
    wait()
    # The step samples nothing, but must still wait until its KV blocks are written.
    assert [wait.stream for wait in npu.streams.waits] == ["main"]
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(move).result()
    assert streams == {"second"}
    assert [wait.stream for wait in npu.streams.waits] == ["main", *["second"] * 6]


def test_the_pool_is_limited_by_device_memory_and_the_operators_index_range(npu, llama, monkeypatch):
    page_bytes, used = 128 * 2048, npu.held + 2 * (npu.peak - npu.held)
    for share, allowed in ((None, 0.9 * 128 * MIB), (0.5, 64 * MIB)):
        runner = runner_on("npu", llama, role="decode", max_num_seqs=64, gpu_memory_utilization=share)
        assert (runner.page_tokens, runner.num_pages) == (128, (allowed - used) // page_bytes)
    monkeypatch.setattr(AscendBackend, "largest_state", 10 * 128 * 256)
    assert runner_on("npu", llama).num_pages == 9


def test_the_profile_run_has_the_largest_steps(npu, llama, monkeypatch):
    shapes, forward = [], PipelineStage.forward

    def watched(self, batch, *rest):
        shapes.append((len(batch.tokens), len(batch.slots)))
        return forward(self, batch, *rest)

    monkeypatch.setattr(PipelineStage, "forward", watched)
    runner_on("npu", llama, max_model_len=24, max_num_seqs=3, enforce_eager=True)
    assert shapes == [(24, 1), (64, 3), (3, 3), (1, 1)]


def test_the_all_zero_k_pe_counts_towards_the_pool(npu, real_heads):
    budget = 64 * MIB
    runner = runner_on("npu", real_heads("glm5_next"), dtype="bfloat16", kv_cache_memory_bytes=budget)
    page_bytes = 4 * runner.block_bytes + 128 * 64 * 2
    assert runner.num_pages == (budget - runner.num_slots * runner.state_checkpoint_bytes) // page_bytes


def test_a_host_without_an_npu_is_refused():
    import_torch_npu()
    with pytest.raises(SetupError, match=r"no NPU was found.*npu-smi info"):
        device.open_device()


def test_a_chip_without_the_operators_is_refused(npu, llama):
    npu.chip = 202
    with pytest.raises(SetupError, match=r"Chip 202 lacks operators.*Atlas A2"):
        runner_on("npu", llama)


@pytest.mark.parametrize(
    ("release", "cuda", "remedy"),
    [("2.13.0", "13.0", "Install the CPU build"), ("2.9.1+cpu", None, 'pip install "torch-npu==2.9.1.*"')],
)
def test_a_torch_that_does_not_fit_is_named(monkeypatch, release, cuda, remedy):
    import_torch_npu()
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert remedy in device._explain_import(ImportError("undefined symbol"))


@pytest.mark.parametrize("is_installed", [False, True])
def test_the_command_names_what_is_missing(llama, tmp_path, redis_url, is_installed):
    variables = environment()
    remedy = 'pip install ".[ascend]"'
    if is_installed:
        variables["PYTHONPATH"] = f"{unpacked()}:{variables.get('PYTHONPATH', '')}".rstrip(":")
        remedy = "Install the CPU build" if torch.version.cuda else "libhccl.so"
    flags = ["--role", "decode", "--redis", redis_url, "--device", "npu", "--cache-dir", tmp_path]
    command = [sys.executable, "-P", "-m", "daybreak_cli", "serve", llama, *flags]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode and "Traceback" not in result.stderr
    assert "Cannot use --device npu" in result.stderr and remedy in " ".join(result.stderr.split())
