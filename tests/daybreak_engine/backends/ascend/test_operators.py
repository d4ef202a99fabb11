"""Tests each Ascend operator against the reference, on the probe's cases and at the NPU's limits."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from daybreak_cli.tools.doctor.operators import check_operators
from daybreak_cli.tools.doctor.report import DoctorReport
from daybreak_core.architectures.layers import SWIGLU, Gating, Routing
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends import delta_rule, open_backend
from daybreak_engine.backends.ascend import recurrent, weights
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe import cases, run_cases, switch_off_failures
from daybreak_engine.probe.cases import CASES, Case
from daybreak_engine.probe.compare import shapes_of
from daybreak_engine.probe.inputs import Inputs
from daybreak_engine.staging import Staging
from quant.schemes import Precision
from testkit.mesh.processes import COMMAND, daybreak
from tests.daybreak_engine.backends.ascend.check import checked_npu
from tests.daybreak_engine.backends.ascend.helpers import with_checked_npu

pytestmark = pytest.mark.accelerator

SCHEMES = ("w8a8", "w4a16", "w4a8", "none")


def prepared(scheme="w8a8", dtype=torch.bfloat16):
    ops, numerics = open_backend(Settings(device="npu")), Numerics(scheme, dtype, dtype)
    ops.prepare(numerics)
    return ops, numerics


def fallbacks_of(selected, *numerics):
    """Assert that every selected case matches the reference, and return the fallbacks that they reported."""
    results = list(run_cases(*prepared(*numerics), selected))
    assert not [(case.operator, case.variant, shape.name, r.fault) for case, shape, r in results if r.fault]
    return {result.fallback for *_, result in results} - {None}


def skipping_experts(make, count, share_kept):
    """Build a `fused_experts` call in which some experts are on other ranks, so their ids are -1.

    The stand-in operators fill the intermediate rows of those experts with NaN.
    """
    gate_up, down = make.weight(count, 128, 64, gated=True), make.weight(count, 64, 64)
    topk_ids = make.choices(make.rows, 4, 8)
    topk_ids = topk_ids.masked_fill(
        (topk_ids >= count) | (make.distinct(make.rows, 4).sigmoid() > share_kept), -1
    )
    x, topk_weights = make.normal(make.rows, 64), make.normal(make.rows, 4).abs() + 0.5
    return lambda: [make.ops.fused_experts(x, topk_weights, topk_ids, gate_up, down, SWIGLU)]


def weighted(build, **options):
    return Case(build.__name__, str(options), partial(build, **options), has_weights=True)


WEIGHT_EDGES = [
    weighted(cases.linear, precision=Precision.ANY, outputs=37, inputs=32),
    weighted(cases.linear, precision=Precision.ANY, outputs=37, inputs=50),
    weighted(cases.linear, precision=Precision.ANY, inputs=96, fp4=True),
    weighted(cases.linear, precision=Precision.HIGH, outputs=20, inputs=64, heads=3),
    weighted(cases.linear, precision=Precision.HIGH, outputs=20, inputs=64, heads=1),
    weighted(cases.fused_experts, width=32, size=32),
    weighted(cases.fused_experts, width=64, size=24),
    *(weighted(skipping_experts, count=count, share_kept=kept) for count, kept in ((4, 0.6), (4, 0), (1, 1))),
]


def test_the_probe_passes_and_few_of_its_cases_fall_back(npu):
    fallbacks = {
        "rotary_cos_sin",
        "weighted_sum",
        "attention_residual_weights",
        "hyper_connection_weights",
        "glu (situ)",
        "glu (unequal limits)",
    }
    assert fallbacks_of(CASES) <= fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_matrices_of_every_scheme_and_of_odd_shapes(npu, scheme, dtype):
    selected = [case for case in CASES if case.has_weights] + WEIGHT_EDGES
    assert fallbacks_of(selected, scheme, dtype) <= {"glu (situ)"}


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_wide_lm_head_is_split_into_slices(npu, scheme):
    wide = weighted(cases.linear, precision=Precision.HIGH, outputs=65536 + 37, inputs=32)
    assert fallbacks_of([wide], scheme) == set()


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_matrices_outside_the_limits_fall_back(npu, monkeypatch, scheme):
    long_rows = weighted(cases.linear, precision=Precision.ANY, outputs=4, inputs=65536)
    assert fallbacks_of([long_rows], scheme) == {"linear (65536 inputs)"}
    monkeypatch.setattr(weights, "MAX_MATRICES", 3)
    many = [
        weighted(skipping_experts, count=4, share_kept=0.6),
        weighted(cases.fused_experts, count=4, fp4=True),
    ]
    assert fallbacks_of(many, scheme) == {"linear (4 matrices)"}


def test_other_shapes_run_or_say_why_not(npu):
    def case(build, **options):
        is_routing = build is cases.select_experts
        return Case(
            build.__name__,
            str(options),
            partial(build, **options),
            canonical=by_expert if is_routing else None,
        )

    by_expert = next(case.canonical for case in CASES if case.operator == "select_experts")
    fused = [
        case(cases.select_experts, routing=Routing(4, normalize=False, scale=2.0)),
        case(cases.select_experts, routing=Routing(4, sigmoid=True, normalize=False, scale=2.0)),
        case(cases.glu, gating=Gating("silu", 2.0, 2.0)),
        case(cases.full_attention, size=72),
        case(cases.paged_attention, heads=2, key_heads=2, size=256),
        case(cases.latent_attention, heads=6, has_k_pe=False),
    ]
    assert fallbacks_of(fused) == set()
    fallbacks = [
        case(cases.select_experts, routing=Routing(2, sigmoid=True, groups=4, active_groups=2), experts=8),
        case(cases.paged_attention, size=24),
        case(cases.paged_attention, heads=65, key_heads=1, size=16),
    ]
    assert fallbacks_of(fallbacks) == {
        "select_experts (4 x 2 experts)",
        "paged_attention (head size 24)",
        "paged_attention (65 heads over 1)",
    }


@pytest.mark.parametrize("tokens", [2, 64, 150])
@pytest.mark.parametrize(
    ("noise", "decay"), [(1, 0.1), (1, 30), (0, 0)], ids=["usual", "forgetful", "repeated"]
)
def test_chunked_kda_is_the_recurrence(tokens, noise, decay):
    torch.manual_seed(tokens)
    q, k = (
        torch.nn.functional.normalize(torch.randn(16) + noise * torch.randn(2, tokens, 16), dim=2)
        for _ in "qk"
    )
    inputs = (
        q,
        k,
        torch.randn(2, tokens, 16),
        -decay * torch.rand(2, tokens, 16),
        1 - noise * torch.rand(2, tokens, 1),
    )
    state = torch.randn(2, 16, 16)
    outputs, after = recurrent.chunked(state[None], *(x[None] for x in inputs))
    torch.testing.assert_close(
        (outputs[0], after), (delta_rule.recurrent(state, *inputs), state), atol=1e-4, rtol=0
    )


aten = torch.ops.aten
# CANN may run these, and sorts of integers, on the AICPU.
AVOIDED = (
    aten.__rshift__,
    aten.__lshift__,
    aten.bitwise_right_shift,
    aten.bitwise_left_shift,
    aten.searchsorted,
)
SORTS = (aten.sort.default, aten.sort.stable)


class Audit(TorchDispatchMode):
    """Records each torch call on the device that an NPU would reject, or would fall back to the CPU for."""

    def __init__(self):
        super().__init__()
        self.seen, self.faults = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if any(x.is_meta for x in tensors) and not func.is_view:
            self.seen.add(func)
            # Torch itself may build the operator from others, or from its form with `out`.
            forms = [func, *([func.overloadpacket.out] if "out" in func.overloadpacket.overloads() else [])]
            has = torch._C._dispatch_has_kernel_for_dispatch_key
            on_npu = any(has(form.name(), "PrivateUse1") for form in forms)
            if not (on_npu or has(func.name(), "CompositeExplicitAutograd")):
                self.faults.add(f"{func} has no NPU kernel")
            if any(x.dtype == torch.float64 for x in tensors):
                self.faults.add(f"{func} uses float64")
            if func.overloadpacket in AVOIDED or (func in SORTS and not args[0].is_floating_point()):
                self.faults.add(f"{func} may leave the vector cores")
            if any(x.is_cpu for x in tensors) and func.name() not in ("aten::copy_", "aten::_to_copy"):
                self.faults.add(f"{func} mixes devices")
        return result


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_every_call_has_an_npu_kernel_and_none_reads_the_device(scheme, monkeypatch):
    """The meta device has no values to read, and runs only torch_npu's own Meta kernels."""
    monkeypatch.setattr(Accelerator, "pinned", Staging.pinned)  # Pinning needs a real device.
    selected = [case for case in CASES if case.has_weights or scheme == "w8a8"]
    with checked_npu(tensors_on="meta"), Audit() as audit:
        ops, numerics = prepared(scheme)
        for case in selected:
            # The excluded cases read tensor values on the host.
            if case.operator not in ("pools", "capture_graph") and "sparse" not in case.variant:
                for shape in shapes_of(case):
                    case.build(Inputs(ops, numerics, shape.spans, shape.rows))()
        assert torch.ops.npu.npu_grouped_matmul.default in audit.seen
        assert audit.faults == set()
        torch.linalg.matrix_exp(torch.ones(2, 2, device="meta"))
        assert audit.faults == {"aten.linalg_matrix_exp.default has no NPU kernel"}


def test_an_operator_that_the_device_gets_wrong_is_switched_off(npu, monkeypatch):
    monkeypatch.setattr(torch.ops.npu, "npu_swiglu", lambda both: both.chunk(2, 1)[0])
    ops, numerics = prepared()
    switch_off_failures(ops, numerics, [case for case in CASES if case.operator in ("glu", "fused_experts")])
    assert [entry for entry in ops.fallbacks if "probe" in entry] == ["glu (failed its probe)"]


def test_a_skipped_expert_takes_nothing_from_another_row(npu):
    ops, numerics = prepared("none")
    make = Inputs(ops, numerics, (), 3)
    matrices = make.weight(4, 128, 64, gated=True), make.weight(4, 64, 64)
    x, topk_weights = make.normal(3, 64), torch.ones(3, 2)
    topk_ids = torch.tensor([[0, 1], [-1, 2], [-1, -1]], dtype=torch.int32)
    expected = ops.fused_experts(x, topk_weights, topk_ids, *matrices, SWIGLU)
    x[0] = torch.nan
    assert torch.equal(ops.fused_experts(x, topk_weights, topk_ids, *matrices, SWIGLU)[1:], expected[1:])


@pytest.mark.parametrize("refuses", [False, True])
def test_the_doctor_says_in_each_row_when_graphs_do_not_work(npu, monkeypatch, capsys, refuses):
    npu.refuses_captures = refuses
    monkeypatch.setattr(
        "daybreak_cli.tools.doctor.operators.CASES",
        [case for case in CASES if case.operator == "capture_graph"],
    )
    check_operators(DoctorReport(), Settings(device="npu"))
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("  capture_graph")]
    assert [("capture_graph (a capture failed" in row, row.endswith("ok")) for row in rows] == [
        (refuses, not refuses)
    ] * 2


def test_a_capture_that_fails_in_the_probe_does_not_stop_the_models(npu, caplog):
    npu.refuses_captures = True
    ops, numerics = prepared()
    before = ops.fallbacks
    switch_off_failures(ops, numerics, [case for case in CASES if case.operator == "capture_graph"])
    assert (npu.counts["captures"], ops.fallbacks, caplog.text.count("eagerly")) == (2, before, 0)


@pytest.mark.long
def test_the_doctor_runs_every_operator():
    result = daybreak(
        "doctor", "--device", "npu", command=("env", f"PYTHONPATH={with_checked_npu()}", *COMMAND)
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0 and " 0 failed" in result.stdout
    assert all(case.operator in result.stdout for case in CASES)
