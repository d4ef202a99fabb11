"""Tests the operator probe on CPU backends with injected faults."""

import logging
from types import SimpleNamespace

import pytest
import torch

from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.reference import FUSIONS, OPERATORS, Backend
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe import CASES, check_operators, run_cases, switch_off_failures
from daybreak_engine.probe.model_cases import cases_for
from daybreak_engine.weights import loader as loading
from testkit.engine import all_logits, make_runner, random_tokens

BFLOAT16 = Numerics("w8a8", None, torch.bfloat16)
EXACT = Numerics("none", torch.float32, torch.float32)


def faulty(operator, corrupt):
    """Return a CPU backend whose `operator` calls `corrupt` with the original method and its arguments."""
    original = getattr(CpuBackend, operator)
    method = {operator: lambda self, *args, **options: corrupt(original.__get__(self), *args, **options)}
    return type("Faulty", (CpuBackend,), method)(1)


def cases_of(*operators):
    return [case for case in CASES if case.operator in operators]


def declared(folder, part="text"):
    """Return the model, part and parameters of a checkpoint, as `cases_for` takes them."""
    model, scope = open_model(Settings(model=str(folder))), WeightScope(CpuBackend(1))
    build_network(scope, model)
    return model, part, scope.parameters(part)


def faults(ops, operator):
    cases = cases_of(operator)
    return [result.fault for _, _, result in run_cases(ops, BFLOAT16, cases) if result.fault]


def crash(*_, **__):
    raise RuntimeError("error 507011:\n  the kernel failed")


def test_every_operator_has_a_case():
    assert {case.operator for case in CASES} == {*OPERATORS, *FUSIONS, "pools", "capture_graph"}


@pytest.mark.parametrize(
    ("operator", "corrupt"),
    [
        ("rms_norm", lambda original, *args: original(*args) * 1.1),
        ("add", lambda original, *args: original(*args).index_fill(1, torch.tensor([5]), torch.nan)),
        ("scale", lambda original, *args: original(*args)[:1]),
        ("glu", lambda original, gate, up, gating: original(up, gate, gating)),
        ("apply_rotary_emb", lambda original, x, cos_sin, interleaved: original(x, cos_sin, not interleaved)),
        ("reshape_and_cache", lambda original, x, pages, batch: None),
        (
            "pool_and_cache",
            lambda original, k, g, bias, kept, *rest: original(k, g, bias, kept.clone(), *rest),
        ),
        ("paged_attention", lambda original, *args: original(*args[:-1], args[-1] * 1.1)),
        ("latent_attention", lambda original, *args: original(*args[:5], None, args[6])),
        ("indexer_topk", lambda original, q, weights, *rest: original(q, weights.abs(), *rest)),
        ("select_experts", lambda original, logits, routing, bias: original(logits, routing, None)),
        ("delta_rule", lambda original, *args: original(*args[:8], args[8].clone(), args[9])),
        ("capture_graph", lambda original, step: step() or (lambda: None)),
    ],
)
def test_a_fault_is_found(operator, corrupt):
    assert faults(faulty(operator, corrupt), operator)


def test_the_order_of_top_k_results_is_ignored():
    assert not faults(
        faulty("select_experts", lambda original, *args: [x.flip(1) for x in original(*args)]),
        "select_experts",
    )
    assert not faults(faulty("indexer_topk", lambda original, *args: original(*args).flip(1)), "indexer_topk")


@pytest.mark.parametrize(
    ("operator", "corrupt", "cause", "others"),
    [
        ("paged_attention", lambda original, *args: -original(*args), "error 2.0e+00, limit 1e-04", []),
        (
            "fused_experts",
            crash,
            "507011: the kernel failed",
            ["linear (shares its weights' layout with fused_experts)"],
        ),
    ],
)
def test_a_failing_operator_is_switched_off_and_logged(
    checkpoint, monkeypatch, caplog, operator, corrupt, cause, others
):
    """The correct backend runs first, so the weight cache already holds weights in its layout."""
    folder, tokens = checkpoint("granitemoe"), random_tokens(40)
    expected = all_logits(make_runner(folder, quantization="none", dtype="float32"), tokens)
    ops = faulty(operator, corrupt)
    switch_off_failures(ops, EXACT, cases_for(*declared(folder)))
    [error] = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert operator in error and cause in error and "SWITCHED OFF" in error

    monkeypatch.setattr(loading, "open_backend", lambda settings: ops)
    runner = make_runner(folder, quantization="none", dtype="float32")
    assert runner.fallbacks == [f"{operator} (failed its probe)", *others]
    torch.testing.assert_close(all_logits(runner, tokens, 13), expected, atol=1e-4, rtol=0)


def test_a_device_that_fails_in_plain_torch_too_stops_the_start():
    ops = CpuBackend(1)
    ops.pools = crash
    with pytest.raises(SetupError, match=r"reshape_and_cache failed .* in plain torch too .*daybreak doctor"):
        switch_off_failures(ops, BFLOAT16, cases_of("reshape_and_cache"))


def test_a_fallback_during_the_probe_is_not_recorded_for_the_model(caplog):
    class Limited(CpuBackend):
        def glu(self, *args):
            self.fall_back("glu", "an odd width")
            return Backend.glu(self, *args)

    ops = Limited(1)
    results = run_cases(ops, BFLOAT16, [case for case in CASES if case.operator == "glu"])
    assert {result.fallback for _, _, result in results} == {"glu (an odd width)"}
    assert ops.fallbacks == caplog.records == []


@pytest.mark.parametrize("method", ["write_block", "write_slot", "copy_slot", "clear_slot"])
def test_a_copy_that_is_lost_stops_the_start(monkeypatch, method):
    class Lossy(StatePools):
        pass

    ops = CpuBackend(1)
    ops.pools = lambda *args: Lossy(*args)
    switch_off_failures(ops, BFLOAT16, cases_of("pools"))
    setattr(Lossy, method, lambda *_: None)
    with pytest.raises(SetupError, match="Copies of KV blocks and state slots failed"):
        switch_off_failures(ops, BFLOAT16, cases_of("pools"))


@pytest.mark.parametrize(
    ("family", "part", "attentions"),
    [
        ("llama", "text", {"paged_attention"}),
        ("idefics3", "vision", {"full_attention"}),
        ("kimi_k31", "text", {"latent_attention", "indexer_topk", "delta_rule", "fused_experts"}),
    ],
)
def test_only_an_accelerator_is_probed_and_only_for_its_model(
    checkpoint, monkeypatch, family, part, attentions
):
    probed, has_experts, ops = [], "fused_experts" in attentions, CpuBackend(1)
    monkeypatch.setattr("daybreak_engine.probe.switch_off_failures", lambda *args: probed.append(args[2]))
    model = declared(checkpoint(family, **({"mxfp4": True} if has_experts else {})), part)
    for accelerator in (None, SimpleNamespace()):
        ops.accelerator = accelerator
        check_operators(ops, BFLOAT16, *model)
    [found] = probed
    every = {
        "paged_attention",
        "full_attention",
        "latent_attention",
        "indexer_topk",
        "delta_rule",
        "fused_experts",
    }
    assert {case.operator for case in found} & every == attentions
    assert any("MXFP4" in case.variant for case in found) == has_experts


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in ("llama", "glm5_next") else pytest.mark.long) for f in FAMILIES],
)
def test_a_correct_backend_passes_at_each_models_sizes(checkpoint, family):
    own = [case for case in cases_for(*declared(checkpoint(family))) if case not in CASES]
    assert {"linear", "reshape_and_cache", "capture_graph"} <= {case.operator for case in own}
    assert not [(c.operator, r.fault) for c, _, r in run_cases(CpuBackend(1), BFLOAT16, own) if r.fault]


@pytest.mark.parametrize("is_the_models", [False, True])
def test_only_a_failure_at_the_models_own_head_size_counts(checkpoint, is_the_models):
    model = declared(checkpoint("llama"))
    size = model[0].architecture.layer_specs[0].attention.head_size

    def reject(original, queries, keys, *rest):
        return (crash if (keys.shape[3] == size) == is_the_models else original)(queries, keys, *rest)

    switch_off_failures(ops := faulty("paged_attention", reject), BFLOAT16, cases_for(*model))
    assert ops.fallbacks == ["paged_attention (failed its probe)"] * is_the_models


def test_a_sparse_model_is_not_probed_with_dense_attention(checkpoint):
    ops = faulty("latent_attention", lambda original, *args: (crash if args[5] is None else original)(*args))
    switch_off_failures(ops, BFLOAT16, cases_for(*declared(checkpoint("deepseek_v32"))))
    assert ops.fallbacks == []


def test_the_widest_matrix_is_probed(checkpoint):
    model, part, parameters = declared(checkpoint("llama"))
    scope = WeightScope(CpuBackend(1))
    parameters.append(scope.matrix(scope.source("head", 5000, 64)))
    ops = faulty("linear", lambda original, *args: original(*args)[:, :4096])
    switch_off_failures(ops, BFLOAT16, cases_for(model, part, parameters))
    assert "linear (failed its probe)" in ops.fallbacks
