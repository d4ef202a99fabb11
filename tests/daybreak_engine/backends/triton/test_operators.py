"""Tests each kernel against the reference: the probe's cases with tighter tolerances, and then edge cases."""

import random
from functools import partial

import pytest
import torch

from daybreak_core.architectures.layers import SWIGLU, Gating, Routing
from daybreak_core.architectures.state import PagedState, SlotState
from daybreak_engine.backends.reference import Backend
from daybreak_engine.probe import CASES, cases, run_cases
from daybreak_engine.probe.cases import Case
from daybreak_engine.probe.compare import Shape, run_case
from daybreak_engine.probe.inputs import Inputs
from quant.schemes import Precision
from tests.daybreak_engine.backends.triton.helpers import DEVICE, make_backend, numerics_of

pytestmark = pytest.mark.accelerator

MATMULS = ("linear", "fused_experts", "fused_add_norm", "lm_head_sample")
ATTENTION = ("paged_attention", "full_attention", "latent_attention", "indexed_attention", "capture_graph")
BOUNDS = {"bfloat16": 8e-3, "float16": 1e-3, "w4a16": 1e-3, "float32": 2e-5, "w8a8": 2e-2, "w4a8": 2e-2}


def bound(operator, arithmetic):
    """Return an operator's error limit. With int8 activations, a code may round differently."""
    return BOUNDS[arithmetic] if operator in MATMULS + ATTENTION else 2e-5


def probe_cases():
    for arithmetic in BOUNDS:
        for case in CASES:
            if case.has_weights or not arithmetic.startswith("w"):
                is_quick = arithmetic == "bfloat16" and case.operator not in (
                    "capture_graph",
                    "indexed_attention",
                )
                is_quick |= arithmetic in ("w8a8", "w4a16") and not case.variant
                name = "-".join([arithmetic, case.operator, *case.variant.replace(",", "").split()])
                yield pytest.param(arithmetic, case, id=name, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("arithmetic", "case"), list(probe_cases()))
def test_the_probes_cases(arithmetic, case):
    numerics = numerics_of(arithmetic)
    for _, _, result in run_cases(make_backend(numerics), numerics, [case]):
        assert (result.exception, result.fallback) == (None, None)
        assert result.error < bound(case.operator, arithmetic)


def check(operator, build, arithmetic="float32", spans=(range(1),), rows=5, num_sms=0, within=None):
    """Assert that the call from `build` matches the reference, to within `within` or the default limit."""
    numerics = numerics_of(arithmetic)
    canonical = next(case.canonical for case in CASES if case.operator == operator)
    case = Case(operator, "", build, canonical=canonical)
    result = run_case(make_backend(numerics, num_sms), numerics, case, Shape("", spans, rows))
    assert result.exception is None
    assert result.error < (within or bound(operator, arithmetic))


@pytest.mark.parametrize(
    ("arithmetic", "rows", "inputs", "options"),
    [
        ("w8a8", 17, 96, {"has_bias": True}),  # Rotated in blocks of 32.
        ("w8a8", 1, 1600, {"has_bias": True}),  # Three uneven splits.
        ("w4a8", 33, 160, {}),
        ("w4a16", 2, 1568, {"heads": 2}),
        ("w4a16", 3, 192, {"precision": Precision.HIGH}),
        ("float16", 130, 50, {"has_bias": True}),
        ("float32", 4, 70, {"heads": 3}),
        ("float32", 4, 64, {"fp4": True}),
    ],
    ids=str,
)
def test_matmul_with_sizes_that_fill_no_tile(arithmetic, rows, inputs, options):
    build = partial(cases.linear, **{"precision": Precision.ANY} | options, outputs=67, inputs=inputs)
    check("linear", build, arithmetic, rows=rows, num_sms=8)


def test_a_router_in_bfloat16_keeps_16_bits_of_its_input():
    def build(make):
        x, weight = make.distinct(3, 64), make.weight(1, 8, 64, Precision.FLOAT)
        return lambda: [make.ops.linear(x, weight)]

    check("linear", build, "bfloat16", within=2e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_reach_the_tensor_cores_exactly(bits):
    """Multiplying by the identity matrix reads each weight back."""

    def build(make):
        weight = make.weight(1, 16, 64, Precision.ANY if bits == 4 else Precision.HIGH)
        return lambda: [make.ops.linear(torch.eye(64, device=make.ops.device), weight)]

    check("linear", build, "w4a16", within=1e-6)


@pytest.mark.parametrize("distribution", ["skipped", "none at all", "crowded"])
def test_experts_with_uneven_routing(distribution):
    def build(make):
        gate_up, down = make.weight(13, 64, 32, gated=True), make.weight(13, 32, 32)
        x, topk_weights, topk_ids = make.normal(40, 32), make.normal(40, 2), make.choices(40, 2, 3) + 10
        if distribution != "crowded":  # When "crowded", each of three experts needs two tiles.
            topk_ids[topk_ids != (12 if distribution == "skipped" else -1)] = -1
            topk_weights[topk_ids < 0] = torch.nan
        return lambda: [make.ops.fused_experts(x, topk_weights, topk_ids, gate_up, down, SWIGLU)]

    check("fused_experts", build)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_glu_with_gelu_activations(activation):
    check("glu", partial(cases.glu, gating=Gating(activation), width=1100))


def test_a_layer_norm_quantized_for_the_next_matmul():
    check("fused_add_norm", partial(cases.fused_add_norm, has_bias=True, width=96), "w8a8")


@pytest.mark.parametrize(
    "routing", [Routing(3, normalize=False), Routing(5, True, True, 2.0, 3, 2)], ids=["softmax", "groups"]
)
def test_ties_go_to_the_lower_expert(routing):
    logits = torch.randint(3, (40, 18), generator=torch.Generator().manual_seed(0)).float()
    actual = make_backend(numerics_of("float32")).select_experts(logits.to(DEVICE), routing)
    torch.testing.assert_close(
        [x.cpu() for x in actual], Backend(torch.device("cpu")).select_experts(logits, routing)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_still_chooses_distinct_experts():
    logits = torch.full((1, 12), torch.nan, device=DEVICE)
    _, topk_ids = make_backend(numerics_of("float32")).select_experts(
        logits, Routing(4, True, groups=3, active_groups=2)
    )
    assert topk_ids.tolist() == [[0, 1, 2, 3]]


def random_spans(seed):
    rng = random.Random(seed)
    starts = [rng.choice([0, rng.randrange(40), rng.randrange(160)]) for _ in range(rng.randint(2, 3))]
    return [range(start, start + rng.choice([1, 2, 3, 16, 17, 35])) for start in starts]


STATEFUL = {
    "reshape_and_cache": partial(cases.reshape_and_cache, state=PagedState("keys", 3, 24)),
    "pool_and_cache": partial(cases.pool_and_cache, pool=8, width=24),
    "paged_attention": partial(cases.paged_attention, heads=3, key_heads=1, size=40),
    "indexer_topk": partial(cases.indexer_topk, pool=2, count=9, heads=20),
    "causal_conv1d": partial(cases.causal_conv1d, width=40, conv_kernel_size=3),
    "delta_rule": partial(cases.delta_rule, bound=None, heads=1, size=24),
    "delta_rule, grouped": partial(cases.delta_rule, bound=None, heads=4, size=24, key_heads=2),
}


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 20))])
@pytest.mark.parametrize("name", STATEFUL)
def test_any_mix_of_sequences(name, seed):
    operator, _, _ = name.partition(",")
    check(operator, STATEFUL[name], spans=random_spans(seed), num_sms=16 * (seed % 2))


@pytest.mark.parametrize(
    ("arithmetic", "within"),
    [
        ("bfloat16", 8e-3),
        *(pytest.param(*pair, marks=pytest.mark.long) for pair in [("float16", 8e-3), ("float32", 2e-5)]),
    ],
)
@pytest.mark.parametrize("operator", ["reshape_and_cache", "paged_attention", "latent_attention"])
def test_int8_pages(operator, arithmetic, within):
    """The float16 tolerance equals bfloat16's, because int8 codes are multiplied in bfloat16 for both."""
    latent = partial(cases.latent_attention, top_k=20, heads=3, rank=40, rope_size=16)
    within = 1e-12 if operator == "reshape_and_cache" else within
    spans = [range(130, 133), range(17)]
    check(operator, STATEFUL.get(operator, latent), f"{arithmetic}+int8", spans, num_sms=16, within=within)


def test_more_heads_than_a_tile_holds_and_more_splits_than_keys():
    build = partial(cases.latent_attention, heads=40)
    check("latent_attention", build, "bfloat16", [range(129, 130)], num_sms=132)


def test_more_than_128_sequences_in_a_batch():
    check(
        "reshape_and_cache",
        STATEFUL["reshape_and_cache"],
        spans=[range(n % 5, n % 5 + 1 + n // 129) for n in range(131)],
    )


def test_attention_reads_nothing_past_a_sequences_end():
    def build(make):
        batch = make.batch(PagedState("keys", 1, 16), PagedState("values", 1, 16))
        for pages in batch.state.values():
            pages[int(batch.page_table[0, 1]), :, 5:] = torch.nan
        return lambda: [make.ops.paged_attention(make.normal(7, 32), *batch.state.values(), batch, 0.25)]

    check("paged_attention", build, spans=[range(30, 37)])


def test_offsets_past_two_to_the_31():
    """The huge cache tensor is barely touched, so on the CPU it takes almost no memory."""
    numerics, results = numerics_of("float16"), []
    for ops, stride in ((Backend(torch.device("cpu")), 512), (make_backend(numerics), 1 << 29)):
        make = Inputs(ops, numerics, [range(3)], 3)
        batch = make.batch(PagedState("keys", 1, 16))
        batch.page_table.fill_(4)
        pages = torch.empty_strided((5, 1, 32, 16), (stride, 16, 16, 1), dtype=torch.half, device=ops.device)
        ops.reshape_and_cache(make.normal(3, 16), pages, batch)
        results.append(ops.paged_attention(make.normal(3, 16), pages, pages, batch, 0.25).cpu())
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)


def test_stored_values_stay_within_float16():
    def build(make):
        batch = make.batch(PagedState("keys", 1, 16))
        make.ops.reshape_and_cache(make.normal(1, 16) * 1e6, batch.state["keys"], batch)
        return batch.state.values

    check("reshape_and_cache", build, "float16")


def test_indexer_topk_over_a_long_context_full_of_ties(monkeypatch):
    """The positions must match in order too. `MAX_SCORES` is lowered so that scoring takes two launches."""
    monkeypatch.setattr("daybreak_engine.backends.triton.kernels.indexer.MAX_SCORES", 5000)
    numerics, results = numerics_of("bfloat16"), []
    for ops in (Backend(torch.device("cpu")), make_backend(numerics)):
        make = Inputs(ops, numerics, [range(2098, 2101)], 3)
        batch = make.batch(PagedState("keys", 1, 16))
        keys, queries = batch.state["keys"].round_(), make.normal(3, 2, 16).round()
        weights = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]], device=ops.device)
        results.append(ops.indexer_topk(queries, weights, keys, batch, 1500).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("decay", [-30.0, 30.0], ids=["no decay", "total decay"])
def test_the_delta_rule_on_a_repeated_token(decay):
    def build(make):
        batch = make.batch(cases.LATENTS, SlotState("state", (1, 16, 16)))
        same, state = make.normal(1, 1, 16).repeat(20, 1, 1), batch.state["state"]
        gates = same * 0 + decay, same[:, :, 0] * 0 + 9, make.normal(1), make.normal(16)
        return lambda: [
            make.ops.delta_rule(same, same, make.normal(20, 1, 16), *gates, None, state, batch),
            state,
        ]

    check("delta_rule", build, spans=[range(20)])


def test_streams_that_are_no_power_of_two():
    check("hyper_connection_weights", partial(cases.hyper_connection_weights, streams=3))
