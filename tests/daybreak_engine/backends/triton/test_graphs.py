"""Tests graph capture of decode steps, with real CUDA graphs on a GPU and with `cuda_stand_in` otherwise."""

import re

import pytest
import torch

from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.settings import Speculation
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.reference import Backend
from daybreak_engine.probe import switch_off
from daybreak_engine.runner.model_runner import ModelRunner
from daybreak_engine.runner.persistent_batch import SequenceSpan
from daybreak_engine.weights import loader as loading
from testkit.engine import make_runner, random_tokens
from tests.daybreak_engine.backends.triton import cuda_stand_in
from tests.daybreak_engine.backends.triton.helpers import DEVICE, HAS_GPU, make_backend, numerics_of

pytestmark = pytest.mark.accelerator

OPTIONS = {"quantization": "none", "dtype": "float32", "max_model_len": 64, "max_num_seqs": 4}


@pytest.fixture
def ops():
    accelerator = Accelerator(DEVICE, None if HAS_GPU else cuda_stand_in.cuda())
    return make_backend(numerics_of("float32"), 2, accelerator)


@pytest.fixture
def runner_on(ops, checkpoint, monkeypatch):
    def make(family):
        with monkeypatch.context() as patch:
            patch.setattr(loading, "open_backend", lambda settings: ops)
            # Both are slow in the interpreter, and have tests of their own.
            patch.setattr(loading, "check_operators", lambda *_: None, raising=False)
            patch.setattr(ModelRunner, "_profile_run", lambda *_: None)
            return make_runner(checkpoint(family), **OPTIONS)

    return make


def decode(runner, steps):
    """Run decode steps and return their logits. Each step lists the sequences that advance by one token."""
    lengths, rows = [0] * 4, []
    for step in steps:
        chunks = []
        for n in step:
            at, slot = lengths[n], n if runner.num_slots else 0
            chunks.append(SequenceSpan(random_tokens(9, n)[at : at + 1], at, [n], slot))
            lengths[n] += 1
        rows += runner.logits(chunks)
    return torch.stack(rows)


def graphs_of(runner):
    """Return the names of the functions that run the captured steps. A real graph's is "replay"."""
    sampling = [replay for replay, _ in runner._sampling_graphs.values()]
    return {replay.__name__ for replay in (*runner._forward_graphs.values(), *sampling)}


def marked(quick, families=FAMILIES):
    return [pytest.param(family, marks=() if family in quick else pytest.mark.long) for family in families]


@pytest.mark.parametrize("family", marked(["qwen3_moe"], ["qwen3_moe", "kimi_k31", "glm5_next"]))
def test_a_graph_replays_on_other_sequences(runner_on, checkpoint, family):
    """Three sequences are padded to four, so one graph serves every step."""
    runner, steps = runner_on(family), [(0, 1, 2), (3, 2, 1, 0), (2, 0, 3)]
    expected = decode(make_runner(checkpoint(family), backend="reference", **OPTIONS), steps)
    torch.testing.assert_close(decode(runner, steps), expected, atol=1e-4, rtol=0)
    assert graphs_of(runner) == {"replay"}
    assert runner.fallbacks == []


@pytest.mark.skipif(HAS_GPU, reason="The test above captures them for real.")
@pytest.mark.parametrize("family", marked(["llama", "granitemoe", "kimi_k31", "glm5_next", "qwen3_5_moe"]))
def test_no_decode_step_reads_the_device(runner_on, family, monkeypatch):
    """The kernels are stubbed out, because a host-device sync shows without running them."""
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    runner = runner_on(family)
    assert graphs_of(runner) == {"replay"}


@pytest.mark.parametrize("cause", ["waits for the GPU in .*Tensor.tolist", "capture failed: out of memory"])
def test_steps_that_cannot_be_captured_run_eagerly(ops, runner_on, checkpoint, monkeypatch, caplog, cause):
    def fail(*_, **__):
        raise RuntimeError("out of memory\nand much else")

    if "waits" in cause:
        switch_off(ops, "paged_attention")
    else:
        monkeypatch.setattr(torch.cuda.CUDAGraph if HAS_GPU else cuda_stand_in.Graph, "capture_begin", fail)
    runner, steps = runner_on("llama"), [(0,), (0, 1), (1,)]
    expected = decode(make_runner(checkpoint("llama"), backend="reference", **OPTIONS), steps)
    torch.testing.assert_close(decode(runner, steps), expected, atol=1e-4, rtol=0)
    [warning] = [message for message in caplog.messages if "eagerly" in message]
    assert re.search(cause, warning) and re.search(cause, runner.fallbacks[-1])


def test_a_backend_without_a_spare_page_runs_no_dummy_step_for_drafts(ops, checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "open_backend", lambda settings: Backend(DEVICE, ops.accelerator))
    monkeypatch.setattr(loading, "check_operators", lambda *_: None, raising=False)
    runner = make_runner(checkpoint("llama"), speculative_config=Speculation(2, 2, 4), **OPTIONS)
    assert runner.is_asynchronous and not graphs_of(runner)
