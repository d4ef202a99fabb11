"""Defines the test cases with which a backend's operators are checked against the reference.

The cases use real models' head sizes, so that backends take their fused paths. Each builder function creates
an operator's arguments from an `Inputs`, and returns a `Call`. The `Call` runs the operator, and returns its
outputs and any state that it modified.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, SWIGLU, Activation, Gating, Routing
from daybreak_core.architectures.state import PagedState, SlotState
from daybreak_engine.backends.reference import IndexerInputs
from daybreak_engine.probe import sampling_cases
from daybreak_engine.probe.inputs import Inputs
from kvstore.keys import BLOCK_TOKENS
from quant.schemes import Precision

Call = Callable[[], Sequence[Tensor]]

HIDDEN, HEAD, LATENT, ROPE_SIZE, EXPERTS = 1024, 128, 512, 64, 64
LATENTS = PagedState("latents", 1, LATENT)
CLAMPED, SITU = Gating("silu", 2.0, 2.0), Gating("situ", 1.5, 2.5)
# The tolerance for top-k selections. It allows about one position in 32 to differ, as near ties do after
# rounding. A wrong selection is far outside it.
SELECTION_TOLERANCE = 0.25
EXACT_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Case:
    """Describes one test call of an operator, and how to compare its results with the reference's.

    `operator` is the name of a `Backend` method, and `variant` labels the case in reports. `build` creates
    the arguments, and returns a function that makes the call.
    """

    operator: str
    variant: str
    build: Callable[[Inputs], Call]
    # The feature that a model must have to need this case: the name of a cache tensor, or "experts", "mxfp4",
    # "zeros", "text" or "vision". None means that every model needs it.
    needs: str | None = None
    has_weights: bool = False  # Whether the result depends on the quantization scheme.
    # Converts results whose order is unspecified to a form that can be compared.
    canonical: Callable[..., Sequence[Tensor]] | None = None
    tolerance: float | None = None  # None means the default for the dtype and scheme.


def take_rows(make: Inputs) -> Call:
    table, indices = make.normal(200, HIDDEN).to(make.numerics.kv_dtype), make.choices(1, make.rows, 200)[0]
    return lambda: [make.ops.take_rows(table, indices)]


def put_rows(make: Inputs) -> Call:
    x, rows = make.normal(make.rows, HIDDEN), make.normal(2, HIDDEN)
    indices = make.choices(1, 2, make.rows)[0].long()
    return _in_place(partial(make.ops.put_rows, x, indices, rows), x)


def copy(make: Inputs) -> Call:
    x, out = make.normal(make.rows, HIDDEN), make.normal(make.rows, HIDDEN)
    return _in_place(partial(make.ops.copy, x, out), out)


def scale(make: Inputs) -> Call:
    x = make.activations(make.rows, HIDDEN)
    return lambda: [make.ops.scale(x, 0.22)]


def add(make: Inputs) -> Call:
    x, y = make.normal(make.rows, HIDDEN), make.activations(make.rows, HIDDEN)
    return lambda: [make.ops.add(x, y, 0.22)]


def rms_norm(make: Inputs, *shape: int, weighted: bool = True) -> Call:
    x, weight = make.activations(make.rows, *shape), make.normal(shape[-1]) if weighted else None
    return lambda: [make.ops.rms_norm(x, weight, 1e-5)]


def layer_norm(make: Inputs, width: int = 768) -> Call:
    x, weight, bias = make.activations(make.rows, width) + 1, make.normal(width), make.normal(width)
    return lambda: [make.ops.layer_norm(x, weight, bias, 1e-5)]


def fused_add_norm(make: Inputs, has_bias: bool = False, width: int = HIDDEN) -> Call:
    x, y, weight = make.normal(make.rows, width), make.normal(make.rows, width), make.normal(width)
    bias, consumer_weight = make.normal(width) if has_bias else None, make.weight(1, 128, width)

    def call() -> Sequence[Tensor]:
        total, norm = make.ops.fused_add_norm(x, y, 0.22, weight, bias, 1e-5, consumer_weight)
        # A backend may prepare the norm for `consumer_weight`, so it is checked through that matmul.
        return total, make.ops.linear(norm, consumer_weight)

    return call


def activate(make: Inputs, activation: Activation) -> Call:
    x = make.activations(make.rows, HIDDEN, scale=2)
    return lambda: [make.ops.activate(x, activation)]


def glu(make: Inputs, gating: Gating, width: int = 512) -> Call:
    gate, up = make.normal(make.rows, 2 * width, scale=2).chunk(2, dim=1)
    return lambda: [make.ops.glu(gate, up, gating)]


def glu_by_head(make: Inputs) -> Call:
    gate, up = make.activations(make.rows, 3, HEAD, scale=2), make.normal(make.rows, 3 * HEAD)
    return lambda: [make.ops.glu(gate, up, SIGMOID_GATE)]


def linear(
    make: Inputs, precision: Precision, outputs: int = 256, inputs: int = HIDDEN, heads: int = 0,
    has_bias: bool = False, fp4: bool = False, zero_points: bool = False,
) -> Call:  # fmt: skip
    x = make.activations(make.rows, *([heads] if heads else []), inputs)
    weight = make.weight(heads or 1, outputs, inputs, precision, fp4=fp4, zero_points=zero_points)
    bias = make.normal(outputs) if has_bias else None
    return lambda: [make.ops.linear(x, weight, bias)]


def select_experts(make: Inputs, routing: Routing, experts: int = EXPERTS) -> Call:
    logits, bias = make.distinct(make.rows, experts), make.distinct(experts) / 10 if routing.sigmoid else None
    return lambda: make.ops.select_experts(logits, routing, bias)


def fused_experts(
    make: Inputs,
    gating: Gating = SWIGLU,
    fp4: bool = False,
    count: int = 8,
    width: int = 256,
    size: int = 128,
) -> Call:
    gate_up = make.weight(count, 2 * size, width, gated=True, fp4=fp4)
    down = make.weight(count, width, size, fp4=fp4)
    x, topk_weights = make.normal(make.rows, width), make.normal(make.rows, 4).abs() + 0.5
    topk_ids = make.choices(make.rows, 4, count + 1) - 1  # -1 is an expert on another rank.
    return lambda: [make.ops.fused_experts(x, topk_weights, topk_ids, gate_up, down, gating)]


def rotary_cos_sin(make: Inputs, axes: int = 1) -> Call:
    positions = make.choices(1, make.rows * axes, 1 << 17).view(-1, axes).squeeze(1)
    own_pairs = (make.choices(1, HEAD // 2, HEAD // 2) % axes) == make.choices(1, axes, axes).T
    frequencies = (make.distinct(HEAD // 2).sigmoid() * own_pairs).squeeze(0)
    return lambda: [make.ops.rotary_cos_sin(positions, frequencies, 1.1)]


def apply_rotary_emb(make: Inputs, width: int, rotary_size: int, interleaved: bool = False) -> Call:
    x, angles = make.activations(make.rows, 4, width), make.normal(make.rows, rotary_size // 2, scale=3)
    return _in_place(
        partial(make.ops.apply_rotary_emb, x, torch.cat([angles.cos(), angles.sin()], 1), interleaved), x
    )


def hadamard(make: Inputs) -> Call:
    x = make.activations(make.rows, 4 * HEAD)
    return lambda: [make.ops.hadamard(x, block) for block in (32, 64, 128)]


def reshape_and_cache(make: Inputs, state: PagedState) -> Call:
    batch = make.batch(state)
    x, pages = make.activations(len(batch.tokens), state.heads * state.width), batch.pages(state.name)
    return _in_place(partial(make.ops.reshape_and_cache, x, pages, batch), *batch.state.values())


def pool_and_cache(make: Inputs, pool: int = 4, width: int = HEAD) -> Call:
    batch = make.batch(
        PagedState("keys", 1, width, True, pool, stays_float=True), SlotState("open", (2, pool, width))
    )
    keys, gates = (make.normal(len(batch.tokens), width) for _ in range(2))
    bias, open_pools, pages = make.normal(pool, width), batch.state["open"], batch.state["keys"]
    # Unused entries of `open_pools` are unspecified, so it is checked through the next step's output.
    make.ops.pool_and_cache(keys, gates, bias, open_pools, pages, batch)
    batch = make.refill([range(span.stop, span.stop + len(span)) for span in make.spans])
    return _in_place(partial(make.ops.pool_and_cache, keys, gates, bias, open_pools, pages, batch), pages)


def paged_attention(make: Inputs, heads: int = 8, key_heads: int = 2, size: int = HEAD) -> Call:
    batch = make.batch(PagedState("keys", key_heads, size, True), PagedState("values", key_heads, size))
    q = make.activations(len(batch.tokens), heads * size)
    keys = batch.pages("keys")
    values = batch.pages("values")
    return lambda: [make.ops.paged_attention(q, keys, values, batch, 2 * size**-0.5)]


def full_attention(make: Inputs, size: int = 64) -> Call:
    q, k, v = make.normal(make.rows, 3 * 4 * size).chunk(3, dim=1)
    return lambda: [make.ops.full_attention(q, k, v, size, size**-0.5)]


def indexer_topk(make: Inputs, pool: int, count: int, heads: int = 32, size: int = HEAD) -> Call:
    batch = make.batch(PagedState("keys", 1, size, True, pool, stays_float=True))
    q, weights = make.normal(len(batch.tokens), heads, size), make.normal(len(batch.tokens), heads)
    return lambda: [make.ops.indexer_topk(q, weights, batch.state["keys"], batch, count)]


def latent_attention(
    make: Inputs, has_k_pe: bool = True, top_k: int = 0, indexed: bool = False, heads: int = 16,
    rank: int = LATENT, rope_size: int = ROPE_SIZE, index_size: int = HEAD,
) -> Call:  # fmt: skip
    """Build a test call of MLA attention, which is dense, or sparse over `top_k` positions per token.

    A `top_k` of 0 means dense. The sparse positions are random. If `indexed`, the call tests
    `Backend.indexed_attention` instead, which selects the positions with the indexer.
    """
    k_pe_states = [PagedState("k_pe", 1, rope_size, stays_float=True)] if has_k_pe else []
    index_keys = PagedState("index", 1, index_size, True, stays_float=True)
    batch = make.batch(PagedState("latents", 1, rank), *k_pe_states, index_keys)
    rows, state = len(batch.tokens), batch.state
    q_pe, k_pe = (make.activations(rows, heads, rope_size), state["k_pe"]) if has_k_pe else (None, None)
    parts = make.normal(rows, heads, rank), q_pe, batch.pages("latents"), k_pe, batch
    if indexed:  # The small scale makes attention nearly uniform, so one different key changes little.
        index = IndexerInputs(make.normal(rows, 32, index_size), make.normal(rows, 32), state["index"], top_k)
        return lambda: make.ops.indexed_attention(index, *parts, 0.01)
    topk_indices = None
    if top_k:
        topk_indices = torch.full((rows, top_k), -1, dtype=torch.int32)
        for row, position in enumerate(position for span in make.spans for position in span):
            seen = make.choices(1, top_k, position + 1)[0].cpu().sort().values
            topk_indices[row, : len(seen)] = seen
        topk_indices = topk_indices.to(make.ops.device)
    return lambda: [make.ops.latent_attention(*parts, topk_indices, 2 * rank**-0.5)]


def causal_conv1d(make: Inputs, width: int = 3 * HEAD, conv_kernel_size: int = 4) -> Call:
    batch = make.batch(LATENTS, SlotState("past", (conv_kernel_size - 1, width)))
    x, filters = make.activations(len(batch.tokens), width), make.normal(conv_kernel_size, width)
    return lambda: [make.ops.causal_conv1d(x, filters, batch.state["past"], batch), batch.state["past"]]


def delta_rule(
    make: Inputs, bound: float | None, heads: int = 2, size: int = HEAD, key_heads: int | None = None
) -> Call:
    """Build a test call of the gated delta rule (linear attention).

    By default the call has KDA's form, with one decay per channel. If `key_heads` is given, it has Gated
    DeltaNet's form, with one decay per head. `bound` is the lower bound of the log decay, if any.
    """
    batch = make.batch(LATENTS, SlotState("state", (heads, size, size)))
    rows, state = len(batch.tokens), batch.state["state"]
    q, k, v, decay = make.normal(rows, 4, heads, size).unbind(1)
    if key_heads:
        q, k, decay = q[:, :key_heads], k[:, :key_heads], decay[..., :1]
    gates = (
        decay,
        make.normal(rows, heads),
        make.normal(heads, scale=0.5),
        make.normal(heads * decay.shape[2], scale=2) - 3,
    )
    return lambda: [make.ops.delta_rule(q, k, v, *gates, bound, state, batch), state]


def weighted_sum(make: Inputs) -> Call:
    parts = [*make.normal(make.rows, 4 * 96).chunk(4, dim=1), make.normal(make.rows, 96)]
    weights = make.activations(make.rows, 4 * len(parts))
    return lambda: [make.ops.weighted_sum(parts, weights)]


def attention_residual_weights(make: Inputs) -> Call:
    parts = [make.normal(make.rows, 192) for _ in range(3)]
    norm, query = make.normal(192), make.normal(192, scale=0.1)
    return lambda: [make.ops.attention_residual_weights(parts, norm, query, 1e-5)]


def hyper_connection_weights(make: Inputs, streams: int = 4) -> Call:
    count = streams * (streams + 2)
    logits, scales, bias = make.normal(make.rows, count), make.normal(3), make.normal(count)
    return lambda: [make.ops.hyper_connection_weights(logits, scales, bias, streams, 20, 1e-6)]


def capture_graph(make: Inputs, attention: Callable[[Inputs], Call], width: int) -> Call:
    """Build a test of graph capture, which checks that a replay uses the batch's current sequence lengths.

    The call that `attention` builds is captured, and then each sequence is advanced by nearly a page. The
    returned call replays the graph. `width` is the width of the attention output.
    """
    attend, ops = attention(make), make.ops
    out = make.normal(sum(map(len, make.spans)), width)
    replay = ops.capture_graph(lambda: ops.copy(ops.rms_norm(attend()[0], None, 1e-5), out))
    later = ops.page_tokens - 1
    make.refill([range(span.start + later, span.stop + later) for span in make.spans])

    # A graph holds only addresses, so the default argument keeps the tensors alive.
    def call(keeps_alive: Call = attend) -> Sequence[Tensor]:
        replay()
        return [out]

    return call


def pools(make: Inputs) -> Call:
    """Return a function that tests copying KV blocks and recurrent state out of and into the cache pools.

    `make` creates the pools for one backend. The function copies in a second thread, as a KV transfer does.
    It returns the bytes that it read and the pools' tensors, for comparison with the reference backend's
    results.
    """
    paged = [PagedState(f"{layer}.keys", 2, HEAD, is_key=True) for layer in range(2)]
    paged += [PagedState("values", 2, HEAD), PagedState("index", 1, HEAD, True, 4, stays_float=True)]
    make.batch(*paged, *(SlotState(f"{layer}.state", (2, 16, HEAD)) for layer in range(2)))
    pools, last = make.pools, make.ops.page_tokens // BLOCK_TOKENS - 1
    if make.ops.accelerator:
        make.ops.accelerator.synchronize()

    def move() -> list[bytes]:
        stored = [pools.read_block(1, last, BLOCK_TOKENS), pools.read_block(2, 0, 12), pools.read_slot(0)]
        pools.write_block(3, 0, stored[0])
        pools.write_block(4, last, stored[1])
        pools.write_slot(1, stored[2])
        pools.copy_slot(1, 2)
        pools.clear_slot(3)
        return stored

    def call() -> Sequence[Tensor]:
        with ThreadPoolExecutor(1) as thread:
            stored = b"".join(thread.submit(move).result())
        return [torch.frombuffer(bytearray(stored), dtype=torch.uint8), *pools.tensors.values()]

    return call


def _in_place(action: Callable[[], None], *changed: Tensor) -> Call:
    """Return a call that runs the in-place `action`, and returns the tensors that it modifies."""

    def call() -> Sequence[Tensor]:
        action()
        return changed

    return call


def _by_expert(topk_weights: Tensor, topk_ids: Tensor) -> Sequence[Tensor]:
    """Scatter the top-k weights into one column per expert, so that their order does not matter."""
    return [torch.zeros(len(topk_weights), 1024).scatter_add_(1, topk_ids.long(), topk_weights.float())]


def _by_position(*results: Tensor) -> Sequence[Tensor]:
    """Make top-k selections comparable in any order, by turning each list of positions into a histogram.

    The positions are the last item of `results`, and the other items are returned unchanged. The -1 padding
    is not counted.
    """
    columns = results[-1].long() + 1
    return [
        *results[:-1],
        torch.zeros(len(columns), 8192).scatter_add_(1, columns, torch.ones(columns.shape))[:, 1:],
    ]


_weighted = partial(Case, has_weights=True)
selection_case = partial(Case, needs="index_keys", canonical=_by_position, tolerance=SELECTION_TOLERANCE)
sample_case = partial(Case, "sample", needs="text", tolerance=EXACT_TOLERANCE)
logprobs_case = partial(Case, "logprobs", needs="text", tolerance=1e-4)  # Logits are float32 in any scheme.
_routing = partial(Case, "select_experts", needs="experts", canonical=_by_expert)
_rotary = partial(Case, "apply_rotary_emb")

# fmt: off
CASES = [
    *(Case(build.__name__, "", build) for build in (take_rows, put_rows, copy, scale, add, rotary_cos_sin)),
    Case("rotary_cos_sin", "three axes", partial(rotary_cos_sin, axes=3), "recurrent"),
    Case("rms_norm", "", lambda make: rms_norm(make, HIDDEN)),
    Case("rms_norm", "by head", lambda make: rms_norm(make, 4, HEAD)),
    Case("rms_norm", "no weight", lambda make: rms_norm(make, HIDDEN, weighted=False)),
    Case("layer_norm", "", layer_norm),
    Case("activate", "gelu", partial(activate, activation="gelu"), "vision"),
    Case("activate", "gelu_tanh", partial(activate, activation="gelu_tanh"), "vision"),
    Case("activate", "sigmoid", partial(activate, activation="sigmoid"), "experts"),
    Case("glu", "silu", partial(glu, gating=SWIGLU)),
    Case("glu", "clamped", partial(glu, gating=CLAMPED), "recurrent"),
    Case("glu", "situ", partial(glu, gating=SITU), "recurrent"),
    Case("glu", "sigmoid", partial(glu, gating=SIGMOID_GATE), "recurrent"),
    Case("glu", "gate by head", glu_by_head, "recurrent"),
    _weighted("linear", "", partial(linear, precision=Precision.ANY)),
    _weighted("linear", "head, bias", partial(linear, precision=Precision.HIGH, has_bias=True)),
    _weighted("linear", "by head", lambda make: linear(make, Precision.HIGH, HEAD, LATENT, 2), "latents"),
    _weighted("linear", "zero points", partial(linear, precision=Precision.ANY, zero_points=True), "zeros"),
    Case("linear", "router", partial(linear, precision=Precision.FLOAT, outputs=EXPERTS)),
    _weighted("fused_add_norm", "", fused_add_norm),
    _routing("softmax", partial(select_experts, routing=Routing(8))),
    _routing("sigmoid, groups", partial(select_experts, routing=Routing(8, True, True, 2.5, 8, 4))),
    _weighted("fused_experts", "", fused_experts, "experts"),
    _weighted("fused_experts", "MXFP4, situ", partial(fused_experts, gating=SITU, fp4=True), "mxfp4"),
    _rotary("halves", partial(apply_rotary_emb, width=HEAD, rotary_size=HEAD)),
    _rotary("part of a head", partial(apply_rotary_emb, width=HEAD, rotary_size=ROPE_SIZE), "index_keys"),
    _rotary("interleaved",
            partial(apply_rotary_emb, width=ROPE_SIZE, rotary_size=ROPE_SIZE, interleaved=True)),
    Case("hadamard", "", hadamard, "keys"),
    Case("reshape_and_cache", "keys",
         partial(reshape_and_cache, state=PagedState("keys", 2, HEAD, is_key=True)), "keys"),
    Case("reshape_and_cache", "latents", partial(reshape_and_cache, state=LATENTS), "latents"),
    Case("pool_and_cache", "", pool_and_cache, "open_pool"),
    Case("paged_attention", "heads of 128", paged_attention, "keys"),
    Case("paged_attention", "heads of 64", partial(paged_attention, heads=9, key_heads=3, size=64), "keys"),
    Case("full_attention", "heads of 64", full_attention, "vision"),
    selection_case("indexer_topk", "", partial(indexer_topk, pool=1, count=128)),
    selection_case("indexer_topk", "pools of 4", partial(indexer_topk, pool=4, count=48), needs="open_pool"),
    Case("latent_attention", "512 + 64", latent_attention, "latents"),
    Case("latent_attention", "512, sparse", lambda make: latent_attention(make, False, 64), "index_keys"),
    selection_case("indexed_attention", "512 + 64", partial(latent_attention, top_k=128, indexed=True)),
    Case("causal_conv1d", "", causal_conv1d, "convolution"),
    Case("delta_rule", "softplus", partial(delta_rule, bound=None), "recurrent"),
    Case("delta_rule", "bounded", partial(delta_rule, bound=-5.0), "recurrent"),
    Case("delta_rule", "grouped", partial(delta_rule, bound=None, heads=4, key_heads=2), "recurrent"),
    *(Case(build.__name__, "", build, "recurrent")
      for build in (weighted_sum, attention_residual_weights, hyper_connection_weights)),
    sample_case("", sampling_cases.sample),
    logprobs_case("", sampling_cases.logprobs),
    _weighted("lm_head_sample", "", sampling_cases.lm_head_sample, "text"),
    Case("pools", "block and slot copies", pools, tolerance=EXACT_TOLERANCE),
    Case("capture_graph", "paged", partial(capture_graph, attention=paged_attention, width=8 * HEAD), "keys"),
    Case("capture_graph", "latent",
         partial(capture_graph, attention=latent_attention, width=16 * LATENT), "latents"),
]
# fmt: on
