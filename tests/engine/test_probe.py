"""The probe, on CPU back ends with planted faults."""

import logging
from types import SimpleNamespace

import pytest
import torch

from engine import loading
from engine.backends.cpu.backend import CpuBackend
from engine.backends.probe import CASES, check_operators, run_cases, switch_off_failures
from engine.backends.reference import FUSIONS, OPERATORS, Backend
from engine.numerics import Numerics
from engine.parameters import Matrix
from families.registry import open_model
from mesh.errors import SetupError
from mesh.settings import Settings
from tests.engine.helpers import all_logits, make_runner, random_tokens

BFLOAT16 = Numerics("w8a8", None, torch.bfloat16)
EXACT = Numerics("none", torch.float32, torch.float32)


def faulty(operator, spoil):
    """`spoil` takes the sound method, and then the arguments."""
    sound = getattr(CpuBackend, operator)
    method = {operator: lambda self, *args, **options: spoil(sound.__get__(self), *args, **options)}
    return type("Faulty", (CpuBackend,), method)(1)


def faults(ops, operator):
    cases = [case for case in CASES if case.operator == operator]
    return [result.fault for _, _, result in run_cases(ops, BFLOAT16, cases) if result.fault]


def crash(*_, **__):
    raise RuntimeError("error 507011:\n  the kernel failed")


def test_every_operator_has_a_case():
    assert {case.operator for case in CASES} == {*OPERATORS, *FUSIONS, "record"}


@pytest.mark.parametrize(
    ("operator", "spoil"),
    [
        ("rms_norm", lambda sound, *args: sound(*args) * 1.1),
        ("add", lambda sound, *args: sound(*args).index_fill(1, torch.tensor([5]), torch.nan)),
        ("scale", lambda sound, *args: sound(*args)[:1]),
        ("glu", lambda sound, gate, up, gating: sound(up, gate, gating)),
        ("rotate", lambda sound, x, angles, neighbours: sound(x, angles, not neighbours)),
        ("store", lambda sound, x, pages, batch: None),
        ("store_pooled", lambda sound, k, g, bias, kept, *rest: sound(k, g, bias, kept.clone(), *rest)),
        ("paged_attention", lambda sound, *args: sound(*args[:-1], args[-1] * 1.1)),
        ("latent_attention", lambda sound, *args: sound(*args[:5], None, args[6])),
        ("select", lambda sound, q, weights, *rest: sound(q, weights.abs(), *rest)),
        ("route", lambda sound, logits, routing, bias: sound(logits, routing, None)),
        ("delta_rule", lambda sound, *args: sound(*args[:8], args[8].clone(), args[9])),
        ("record", lambda sound, step: step() or (lambda: None)),
    ],
)
def test_a_fault_is_found(operator, spoil):
    assert faults(faulty(operator, spoil), operator)


def test_the_order_of_a_choice_is_free():
    assert not faults(faulty("route", lambda sound, *args: [x.flip(1) for x in sound(*args)]), "route")
    assert not faults(faulty("select", lambda sound, *args: sound(*args).flip(1)), "select")


@pytest.mark.parametrize(
    ("operator", "spoil", "cause", "others"),
    [
        ("paged_attention", lambda sound, *args: -sound(*args), "error 2.0e+00, limit 1e-04", []),
        ("experts", crash, "507011: the kernel failed", ["linear (shares its weights' layout with experts)"]),
    ],
)
def test_what_fails_is_switched_off_loudly(checkpoint, monkeypatch, caplog, operator, spoil, cause, others):
    """The sound run comes first, so that its packed weights are in the cache."""
    folder, tokens = checkpoint("granitemoe"), random_tokens(40)
    expected = all_logits(make_runner(folder, quantization="none", dtype="float32"), tokens)
    ops = faulty(operator, spoil)
    switch_off_failures(ops, EXACT, {"keys", "experts"})
    [error] = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert operator in error and cause in error and "SWITCHED OFF" in error

    monkeypatch.setattr(loading, "open_backend", lambda settings: ops)
    runner = make_runner(folder, quantization="none", dtype="float32")
    assert runner.fallbacks == [f"{operator} (failed its probe)", *others]
    torch.testing.assert_close(all_logits(runner, tokens, 13), expected, atol=1e-4, rtol=0)


def test_a_device_that_fails_in_plain_torch_too_stops_the_start():
    ops = CpuBackend(1)
    ops.pools = crash
    with pytest.raises(SetupError, match=r"store failed .* in plain torch too .*daybreak doctor"):
        switch_off_failures(ops, BFLOAT16, {"keys"})


def test_a_fallback_for_the_probes_shapes_is_not_the_models(caplog):
    class Picky(CpuBackend):
        def glu(self, *args):
            self.fall_back("glu", "an odd width")
            return Backend.glu(self, *args)

    ops = Picky(1)
    results = run_cases(ops, BFLOAT16, [case for case in CASES if case.operator == "glu"])
    assert {result.fallback for _, _, result in results} == {"glu (an odd width)"}
    assert ops.fallbacks == caplog.records == []


@pytest.mark.parametrize(
    ("family", "part", "features"),
    [
        ("llama", "text", {"keys", "values"}),
        ("idefics3", "vision", {"tower"}),
        ("kimi_k31", "text", {"latents", "index_keys", "convolution", "recurrent", "experts", "mxfp4"}),
    ],
)
def test_only_an_accelerator_is_probed_and_only_for_its_model(
    checkpoint, monkeypatch, family, part, features
):
    probed, has_experts, ops = [], "experts" in features, CpuBackend(1)
    monkeypatch.setattr("engine.backends.probe.switch_off_failures", lambda *args: probed.append(args[2]))
    model = open_model(Settings(model=str(checkpoint(family, **({"mxfp4": True} if has_experts else {})))))
    for accelerator in (None, SimpleNamespace()):
        ops.accelerator = accelerator
        check_operators(ops, BFLOAT16, model, part, [Matrix([], None, gated=has_experts)])
    [found] = probed
    assert found - {"extra_keys", "open_pool"} == features
