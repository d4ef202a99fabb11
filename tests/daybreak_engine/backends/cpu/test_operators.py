"""Tests each native operator against the reference, on every instruction set that this processor supports."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from daybreak_core.architectures.layers import SIGMOID_GATE, SWIGLU, Gating, Routing
from daybreak_core.architectures.state import PagedState, StateLayout
from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import Backend, PackedMatrices
from daybreak_engine.kv_cache.pools import StatePools
from quant.formats import mxfp4
from quant.rtn import quantize
from quant.schemes import QuantizedMatrix, StaticScale, WeightFormat

REFERENCE = Backend(torch.device("cpu"))
FLOAT_TYPES = [torch.float32, torch.bfloat16, torch.float16]
# Each is a float dtype, or (weight bits, activation bits, a rotation block size or another format option).
KINDS = [
    *FLOAT_TYPES,
    (8, 8, 32),
    (8, 16, 0),
    (4, 8, 0),
    (4, 16, 0),
    (4, 8, "fp4"),
    (4, 16, "fp4"),
    (4, 24, "fp4"),
    *((4, bits, "affine") for bits in (8, 16, 24)),
    (4, 16, "ordered"),
    (8, 8, StaticScale(0.02)),
    (8, 8, StaticScale(0.02, -37)),
]


@pytest.fixture(params=_native.instruction_sets(), scope="module")
def cpu(request):
    return CpuBackend(3, request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def bound(ops, matrices, gated=False):
    """Pack and stack `matrices`, and return them as one weight for the backend `ops`."""
    packed = [ops.pack(matrix, gated) for matrix in matrices]
    tensors = {name: torch.stack([each[name] for each in packed]) for name in packed[0]}
    first = matrices[0]
    if isinstance(first, QuantizedMatrix):
        return ops.bind(PackedMatrices(tensors, first.format, *first.codes.shape))
    return ops.bind(PackedMatrices(tensors, None, *first.shape))


def random_matrix(kind, outputs, inputs):
    """Return a random matrix of a kind from `KINDS`."""
    values = torch.randn(outputs, inputs) / inputs**0.5
    if isinstance(kind, torch.dtype):
        return values.to(kind)
    bits, activation_bits, rotation = kind
    if rotation == "fp4":
        codes = torch.randint(16, values.shape, dtype=torch.int8)
        powers = torch.randint(6, 9, (outputs, inputs // 32))
        return QuantizedMatrix(mxfp4.weight_format(activation_bits), codes, 0.5**powers)
    format = WeightFormat(bits, 32 if bits == 4 else inputs, activation_bits)
    if isinstance(rotation, int):
        return quantize(values, replace(format, rotation=rotation))
    matrix = quantize(values, format)
    if rotation == "affine":
        scales = (matrix.scales * (1 + torch.rand(matrix.scales.shape)) / 3).half().float()
        zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8)
        return QuantizedMatrix(
            replace(format, zero_points=True, fine_scales=True), matrix.codes, scales, zeros
        )
    if rotation == "ordered":
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).int()
        return replace(matrix, format=replace(format, order=1), order=order)
    return replace(matrix, format=replace(format, static=rotation))


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_close_but_for_rounding(actual, expected):
    """Assert that most rows match closely, allowing some in which an activation rounded the other way."""
    errors = (actual - expected).abs().amax(1)
    assert errors.median() < 1e-4
    assert errors.max() < 0.03


@pytest.mark.parametrize("width", [5, 64, 100])
def test_row_operators(cpu, width):
    x, y = (3 * torch.randn(150, 2 * width + 1))[:, 1:].chunk(2, dim=1)
    x[0, :2] = torch.tensor([-200.0, 200.0])
    weight, bias = torch.randn(2, width)
    for name, *arguments in [
        ("add", x, y, 0.22),
        ("scale", x, 12.0),
        ("rms_norm", x, weight, 1e-5),
        ("layer_norm", x, weight, bias, 1e-6),
        ("activate", x, "gelu_tanh"),
        ("activate", x, "gelu"),
        ("rms_norm", x[:, None], None, 1e-5),
        *(
            ("glu", x, y, gating)
            for gating in (SWIGLU, SIGMOID_GATE, Gating("silu", 2, 1), Gating("situ", 4, 25))
        ),
        ("weighted_sum", [x, y, x], torch.randn(150, 6)),
        ("attention_residual_weights", [x, y], weight, bias / width, 1e-6),
        ("hyper_connection_weights", torch.randn(9, 24), torch.rand(3), torch.randn(24), 4, 20, 1e-6),
        ("rotary_cos_sin", ints([0, 1, 1_048_575]), torch.rand(width), 1.5),
        *(("take_rows", x.to(dtype), ints([7, 0, 7, 149])) for dtype in FLOAT_TYPES),
    ]:
        assert_close(getattr(cpu, name)(*arguments), getattr(REFERENCE, name)(*arguments))


@pytest.mark.parametrize("pairs", [12, 4])
@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_emb(cpu, pairs, interleaved):
    x, cos_sin = torch.randn(9, 3, 24), torch.randn(9, 2 * pairs)
    expected = x.clone()
    REFERENCE.apply_rotary_emb(expected, cos_sin, interleaved)
    cpu.apply_rotary_emb(x, cos_sin, interleaved)
    assert_close(x, expected)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 32), (77, 96), (256, 576)])
def test_linear(cpu, kind, outputs, inputs):
    matrix, x, bias = random_matrix(kind, outputs, inputs), torch.randn(333, inputs), torch.randn(outputs)
    x[5] = 0
    weight = bound(cpu, [matrix])
    together = cpu.linear(x, weight, bias)
    assert_close_but_for_rounding(together, REFERENCE.linear(x, bound(REFERENCE, [matrix]), bias))
    alone = CpuBackend(1, cpu.instruction_set)
    for rows in range(1, 14):
        assert torch.equal(alone.linear(x[rows : 2 * rows], weight, bias), together[rows : 2 * rows])


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("centred", [False, True])
def test_fused_add_norm_is_bit_identical_to_the_unfused_operators(cpu, kind, centred):
    (x, y), (weight, bias) = torch.randn(2, 200, 96), torch.randn(2, 96)
    consumer_weight, other = (bound(cpu, [random_matrix(each, 40, 96)]) for each in (kind, (8, 8, 32)))
    arguments = x, y, 0.22, weight, bias if centred else None, 1e-5
    parts, fused = Backend.fused_add_norm(cpu, *arguments), cpu.fused_add_norm(*arguments, consumer_weight)
    assert all(map(torch.equal, parts, fused))
    for matrix in (other, consumer_weight):
        assert torch.equal(cpu.linear(fused[1], matrix), cpu.linear(parts[1], matrix))


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_sums_are_exact_at_the_extremes(cpu, bits):
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    codes = torch.tensor([low, high], dtype=torch.int8)[torch.randint(2, (32, 256))]
    codes[0], codes[1] = low, high
    x = torch.tensor([-127.0, -65.0, -64.0, 0.0, 1.0, 64.0, 65.0, 127.0])[torch.randint(8, (40, 256))]
    x[0], x[1] = 127, -127
    group = 32 if bits == 4 else 256
    matrix = QuantizedMatrix(WeightFormat(bits, group, 8), codes, torch.ones(32, 256 // group))
    assert torch.equal(cpu.linear(x, bound(cpu, [matrix])).long(), x.long() @ codes.long().T)


@pytest.mark.parametrize("kind", [torch.float32, (8, 8, 32)], ids=str)
def test_each_head_is_multiplied_by_its_own_matrix(cpu, kind):
    matrices, x = [random_matrix(kind, 40, 64) for _ in range(3)], torch.randn(170, 3, 96)[..., :64]
    assert_close_but_for_rounding(
        cpu.linear(x, bound(cpu, matrices)), REFERENCE.linear(x, bound(REFERENCE, matrices))
    )


@pytest.mark.parametrize(
    "routing",
    [Routing(8), Routing(8, normalize=False), Routing(4, True, True, 2.5, 5, 2), Routing(3, True, False)],
    ids=str,
)
def test_routing_breaks_ties_towards_the_lower_expert(cpu, routing):
    logits = torch.tensor([-30.0, 0.0, 30.0])[torch.randint(3, (200, 30))]
    bias = torch.randint(2, (30,)) / 8 if routing.sigmoid else None
    (topk_weights, topk_ids), (expected_weights, expected) = (
        ops.select_experts(logits, routing, bias) for ops in (cpu, REFERENCE)
    )
    assert torch.equal(topk_ids, expected)
    assert_close(topk_weights, expected_weights)


def test_expert_counts_skip_padding_and_survive_ids_that_are_out_of_range(cpu):
    topk_ids, is_token = torch.randint(-1, 8, (3, 50, 4), dtype=torch.int32), ints([1] * 45 + [0] * 5)
    expected = torch.stack([ids[:45].clamp(0, 6).flatten().bincount(minlength=7) for ids in topk_ids])
    for ops in (cpu, REFERENCE):
        counts = torch.full((3, 7), 1 << 40)
        ops.count_experts(list(topk_ids), is_token, counts)
        assert torch.equal(counts - (1 << 40), expected)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_experts(cpu, kind):
    gate_up, down = ([random_matrix(kind, *shape) for _ in range(6)] for shape in ((192, 64), (64, 96)))
    x, logits = torch.randn(400, 64), torch.randn(400, 6) + torch.tensor([9, 0, 0, -9, 0, 0])
    topk_weights, topk_ids = REFERENCE.select_experts(logits, Routing(3))

    def run(ops, rows=slice(None)):
        weights = bound(ops, gate_up, gated=True), bound(ops, down)
        return ops.fused_experts(x[rows], topk_weights[rows], topk_ids[rows], *weights, SWIGLU)

    together = run(cpu)
    assert_close_but_for_rounding(together, run(REFERENCE))
    for rows in (slice(0, 1), slice(3, 10), slice(100, 399)):
        assert torch.equal(run(cpu, rows), together[rows])


def attend_in_steps(ops, dtype, sequences, steps, heads, size):
    """Run paged attention over two sequences in several steps, and return all their rows.

    Each step gives the number of new tokens of each sequence.
    """
    layout = StateLayout((PagedState("k", heads, size, is_key=True), PagedState("v", heads, size)))
    state = StatePools(layout.in_int8() if dtype == torch.int8 else layout, dtype, 60, 0).tensors
    for pages in state.values():
        if isinstance(ops, CpuBackend) and pages.is_floating_point():
            pages[:] = torch.nan  # Stale page contents must not reach the results.
    table = ints(np.random.default_rng(0).permutation(60).reshape(2, 30))
    done, results = [0, 0], [[], []]
    for counts in steps:
        spans = [range(done[s], done[s] + count) for s, count in enumerate(counts)]
        q, k, v = (torch.cat([sequences[s][part][span] for s, span in enumerate(spans)]) for part in range(3))
        positions = ints([*spans[0], *spans[1]])
        batch = ForwardBatch(
            positions, positions, ints([0, counts[0], sum(counts)]), table, ints([0, 0]), state
        )
        keys, values = batch.pages("k"), batch.pages("v")
        ops.reshape_and_cache(k, keys, batch)
        ops.reshape_and_cache(v, values, batch)
        for s, rows in enumerate(ops.paged_attention(q, keys, values, batch, 0.3).split(counts)):
            results[s].append(rows.clone())
            done[s] += counts[s]
    return torch.cat(results[0] + results[1])


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, torch.int8], ids=str)
@pytest.mark.parametrize(("heads", "group", "size"), [(2, 2, 64), (1, 3, 24), (3, 1, 42)])
def test_paged_attention(cpu, dtype, heads, group, size):
    widths = [heads * group * size, heads * size, heads * size]
    sequences = [torch.randn(length, sum(widths)).split(widths, dim=1) for length in (600, 37)]
    whole = attend_in_steps(cpu, dtype, sequences, [(600, 37)], heads, size)
    assert_close(whole, attend_in_steps(REFERENCE, dtype, sequences, [(600, 37)], heads, size))
    steps = [(1, 30), (253, 1), (1, 1), (1, 1), (1, 1), (300, 2), (43, 1)]
    assert torch.equal(attend_in_steps(cpu, dtype, sequences, steps, heads, size), whole)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[1:], ids=str)
def test_stored_values_round_as_torch_rounds_them(cpu, dtype):
    x = torch.randn(32, 512) * 10.0 ** torch.randint(-9, 7, (32, 512))
    positions = torch.arange(32, dtype=torch.int32)
    batch = ForwardBatch(positions, positions, ints([0, 32]), ints([[0]]), ints([0]), {})
    actual, expected = torch.zeros(2, 1, 1, 32, 512, dtype=dtype)
    cpu.reshape_and_cache(x, actual, batch)
    REFERENCE.reshape_and_cache(x, expected, batch)
    assert torch.equal(actual, expected)
    assert actual.isfinite().all()


def test_full_attention(cpu):
    q, k, v = torch.randn(300, 3 * 72).chunk(3, dim=1)
    assert_close(cpu.full_attention(q, k, v, 24, 0.2), REFERENCE.full_attention(q, k, v, 24, 0.2))


def test_a_wrong_shape_is_refused_before_the_kernel_runs(cpu):
    with pytest.raises(ValueError, match="an operator needs"):
        cpu.add(torch.zeros(4, 8), torch.zeros(3, 8))


def test_a_replay_reads_the_new_contents_without_calling_python(cpu):
    x, out, calls = torch.ones(2, 8), torch.empty(2, 4), []

    def step():
        calls.append(1)
        cpu.copy(cpu.scale(x, 2.0)[:, :4], out)

    replay = cpu.capture_graph(step)
    x += 2
    replay()
    assert (len(calls), out.unique().tolist()) == (1, [6.0])


def test_a_torch_operation_during_capture_keeps_the_step_eager_and_is_logged(caplog):
    cpu, x, out = CpuBackend(1), torch.ones(2, 8), torch.empty(2, 8)
    with caplog.at_level(logging.WARNING):
        replay = cpu.capture_graph(lambda: cpu.copy(x.neg(), out))
    x += 2
    replay()
    assert out.unique().tolist() == [-3.0]
    assert "aten.neg" in caplog.text


def test_the_cpu_backend_has_no_fallbacks(cpu):
    assert cpu.fallbacks == []
