"""Defines the cases that `benchmarks.kernels.cpu` times.

Matmuls and paged attention have the Granite MoE's shapes, sampling has Qwen's vocabulary, and most other
cases have Kimi's shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from daybreak_core.architectures.layers import SWIGLU, Routing
from daybreak_core.architectures.state import PagedState, SlotState, StateLayout
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Quantization
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import IndexerInputs, PackedMatrices
from daybreak_engine.backends.sampling_inputs import LOGPROBS_WIDTH, SamplingBatch, SamplingState, VocabShard
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.runner.sampler import row_params
from quant.rtn import quantize
from quant.schemes import Precision, format_for

HIDDEN, EXPERT, EXPERTS, ACTIVE = 1024, 512, 32, 8
VOCABULARY = 151_936
# Weights are duplicated up to this size, so that they are read from memory, as a real model's are.
UNCACHED_BYTES = 200e6
# For each scheme: the peak rate that bounds it, and how many such multiply-adds one product needs.
ARITHMETIC = {"none": ("float", 1), "w8a8": ("int8", 1), "w4a8": ("int4", 1), "w4a16": ("int4", 2)}


@dataclass(frozen=True)
class Case:
    """Describes a workload: one call of `run` does `amount` units of the work that `limit` names."""

    run: Callable[[], Any]
    amount: float
    limit: str  # "bytes", or a kind of multiply-add: "float", "int8" or "int4".


def _weight(
    ops: CpuBackend, scheme: Quantization, shape: tuple[int, int], count: int, gated: bool = False
) -> tuple[Callable[[], Any], int]:
    """Return a function that copies a random stack of `count` matrices, and the size of a copy in bytes."""
    values, format = torch.randn(shape).bfloat16(), format_for(scheme, Precision.ANY, shape[1])
    packed = ops.pack(quantize(values, format) if format else values, gated)

    def copy() -> Any:
        # numpy asks for huge pages, as the weight cache does.
        stacks = {
            name: torch.from_numpy(t.view(torch.uint8).numpy()[None].repeat(count, 0)).view(t.dtype)
            for name, t in packed.items()
        }
        return ops.bind(PackedMatrices(stacks, format, *shape))

    return copy, count * sum(tensor.nbytes for tensor in packed.values())


def _matmul(run: Callable[[], Any], scheme: Quantization, rows: int, size: float, products: float) -> Case:
    """Return a case that counts bytes for one row, which is memory-bound, and otherwise multiply-adds."""
    limit, factor = ARITHMETIC[scheme]
    return Case(run, size, "bytes") if rows == 1 else Case(run, factor * rows * products, limit)


def linear(scheme: Quantization, rows: int, ops: CpuBackend) -> Case:
    copy, size = _weight(ops, scheme, (4 * HIDDEN, HIDDEN), 1)
    weights = [copy() for _ in range(int(UNCACHED_BYTES / size) if rows == 1 else 4)]
    x = torch.randn(rows, HIDDEN)

    def run() -> None:
        for weight in weights:
            ops.linear(x, weight)

    return _matmul(run, scheme, rows, len(weights) * size, len(weights) * 4 * HIDDEN**2)


def fused_experts(scheme: Quantization, rows: int, ops: CpuBackend) -> Case:
    gate_up, gate_up_size = _weight(ops, scheme, (2 * EXPERT, HIDDEN), EXPERTS, gated=True)
    down, down_size = _weight(ops, scheme, (HIDDEN, EXPERT), EXPERTS)
    size = (gate_up_size + down_size) * (ACTIVE / EXPERTS if rows == 1 else 1)
    layers = [(gate_up(), down()) for _ in range(max(2, int(UNCACHED_BYTES / size)))]
    x, logits = torch.randn(rows, HIDDEN), torch.randn(rows, EXPERTS)

    def run() -> None:
        for weights in layers:
            ops.fused_experts(x, *ops.select_experts(logits, Routing(ACTIVE)), *weights, SWIGLU)

    # With only four rows for each expert, 16-bit and 8-bit weights are memory-bound.
    if rows == 16 and scheme in ("none", "w8a8"):
        return Case(run, len(layers) * size, "bytes")
    return _matmul(run, scheme, rows, len(layers) * size, len(layers) * ACTIVE * 3 * EXPERT * HIDDEN)


def _last_rows(
    rows: int, context: int, *paged: PagedState, slots: tuple[SlotState, ...] = ()
) -> ForwardBatch:
    """Return a batch of the last `rows` tokens of one `context`-token sequence, with random cached state."""
    state = StatePools(StateLayout(paged, slots), torch.bfloat16, context // 32, 1).tensors
    for tensor in state.values():
        tensor.uniform_(-1, 1)
    counting, starts = torch.arange(context, dtype=torch.int32), torch.tensor([0, rows], dtype=torch.int32)
    return ForwardBatch(
        counting[-rows:], counting[-rows:], starts, counting[None, : context // 32], counting[:1], state
    )


def attention(rows: int, context: int, layers: int, ops: CpuBackend) -> Case:
    paged = [PagedState(f"{n}{part}", 8, 64, is_key=part == "k") for n in range(layers) for part in "kv"]
    batch, q = _last_rows(rows, context, *paged), torch.randn(rows, 16 * 64)

    def run() -> None:
        for n in range(layers):
            ops.paged_attention(q, batch.state[f"{n}k"], batch.state[f"{n}v"], batch, 0.125)

    keys = layers * rows * (context - rows / 2)
    return Case(run, keys * 2 * 8 * 64 * 2, "bytes") if rows == 1 else Case(run, keys * 2 * 16 * 64, "float")


def indexer_topk(rows: int, context: int, heads: int, size: int, count: int, ops: CpuBackend) -> Case:
    batch = _last_rows(rows, context, PagedState("keys", 1, size, is_key=True))
    arguments = torch.randn(rows, heads, size), torch.randn(rows, heads), batch.state["keys"], batch, count
    return Case(partial(ops.indexer_topk, *arguments), rows * (context - rows / 2) * heads * size, "float")


def latent_attention(rows: int, context: int, count: int | None, ops: CpuBackend) -> Case:
    batch = _last_rows(rows, context, PagedState("latents", 1, 512), PagedState("extra", 1, 64))
    q = torch.randn(rows, 96, 576)
    topk_indices = torch.rand(rows, context - rows).topk(count).indices.sort().values.int() if count else None
    arguments = (
        q[..., :512],
        q[..., 512:],
        batch.state["latents"],
        batch.state["extra"],
        batch,
        topk_indices,
        0.07,
    )
    return Case(
        partial(ops.latent_attention, *arguments), rows * (count or context) * 96 * (576 + 512), "float"
    )


def indexed_attention(rows: int, context: int, short_sequences: int, ops: CpuBackend) -> Case:
    """Return a case with the last `rows` tokens of a long context, plus decodes at position 4,096."""
    long = _last_rows(rows, context, PagedState("keys", 1, 128, is_key=True), PagedState("latents", 1, 512))
    positions = torch.cat([long.positions, long.positions.new_full([short_sequences], 4096)])
    starts = torch.tensor([0, *range(rows, len(positions) + 1)], dtype=torch.int32)
    table, count = long.page_table.expand(short_sequences + 1, -1), len(positions)
    batch = ForwardBatch(positions, positions, starts, table, starts[1:], long.state)
    index = IndexerInputs(torch.randn(count, 32, 128), torch.randn(count, 32), long.state["keys"], 2048)
    arguments = index, torch.randn(count, 96, 512), None, long.state["latents"], None, batch, 0.07
    products = int(positions.sum()) * 32 * 128 + count * 2048 * 96 * 2 * 512
    return Case(partial(ops.indexed_attention, *arguments), products, "float")


def full_attention(ops: CpuBackend) -> Case:
    """Return a case with one image tile in SmolVLM's vision encoder.

    The operator builds its batch with torch, so it cannot be captured, and Python's overhead is timed too.
    """
    return Case(
        partial(ops.full_attention, *torch.randn(3, 1024, 768), 64, 0.125), 2 * 1024**2 * 768, "float"
    )


def fused_add_norm(rows: int, ops: CpuBackend) -> Case:
    """Return a case that moves 17 bytes per value: it reads two floats, and writes two floats and an int8."""
    consumer_weight = _weight(ops, "w8a8", (HIDDEN, HIDDEN), 1)[0]()
    run = partial(
        ops.fused_add_norm,
        *torch.randn(2, rows, HIDDEN),
        1.0,
        torch.randn(HIDDEN),
        None,
        1e-5,
        consumer_weight,
    )
    return Case(run, rows * HIDDEN * 17, "bytes")


def delta_rule(rows: int, ops: CpuBackend) -> Case:
    batch = _last_rows(rows, 512, PagedState("unused", 1, 8), slots=(SlotState("state", (96, 128, 128)),))
    gates = torch.randn(rows, 96), torch.zeros(96), torch.zeros(96 * 128), -5.0
    run = partial(ops.delta_rule, *torch.randn(4, rows, 96, 128), *gates, batch.state["state"], batch)
    return Case(run, rows * 96 * 128 * 128 * 4, "float")


def _sampling_inputs(
    rows: int, top_p: float | None, ops: CpuBackend
) -> tuple[SamplingBatch, SamplingState, VocabShard, torch.Tensor]:
    """Return the arguments of `sample` after the logits: greedy, or at temperature 1 with `top_p`."""
    state, counting = SamplingState.allocate(rows, VOCABULARY, ops.device), torch.arange(rows).int()
    params = SamplingParams(1, temperature=float(top_p is not None), top_p=top_p or 1.0)
    state.params[:] = torch.from_numpy(row_params(params, 0, VOCABULARY).pack())
    return SamplingBatch(counting, counting), state, VocabShard(range(VOCABULARY)), counting.clone()


def sample(rows: int, top_p: float | None, ops: CpuBackend) -> Case:
    logits = 3 * torch.randn(rows, VOCABULARY)
    return Case(partial(ops.sample, logits, *_sampling_inputs(rows, top_p, ops)), logits.nbytes, "bytes")


def lm_head_sample(rows: int, hidden: int, top_p: float | None, ops: CpuBackend) -> Case:
    """Return a case that counts only the LM head's work, so that sampling shows as a lower share."""
    copy, size = _weight(ops, "w8a8", (VOCABULARY, hidden), 1)
    arguments = torch.randn(rows, hidden) * 3 / hidden**0.5, copy(), 1.0, *_sampling_inputs(rows, top_p, ops)
    run = partial(ops.lm_head_sample, *arguments, torch.empty(rows, LOGPROBS_WIDTH))
    return _matmul(run, "w8a8", rows, size, VOCABULARY * hidden)


CASES: dict[str, Callable[[CpuBackend], Case]] = {
    **{
        f"{kernel.__name__} {scheme}, {rows} rows": partial(kernel, scheme, rows)
        for kernel, sizes in ((linear, (1, 512)), (fused_experts, (1, 16, 512)))
        for scheme in ARITHMETIC
        for rows in sizes
    },
    "attention, 1 row": partial(attention, 1, 4096, 24),
    "attention, 512 rows": partial(attention, 512, 4096, 1),
    "indexer_topk, 1 row": partial(indexer_topk, 1, 131072, 32, 128, 2048),
    "indexer_topk, 64 rows": partial(indexer_topk, 64, 32768, 32, 128, 2048),
    "indexer_topk narrow, 512 rows": partial(indexer_topk, 512, 262144, 2, 32, 64),
    "latent attention, 1 row": partial(latent_attention, 1, 8192, None),
    "latent attention sparse, 16 rows": partial(latent_attention, 16, 65536, 2048),
    "indexed attention, 32 rows": partial(indexed_attention, 32, 32768, 0),
    "indexed attention, mixed lengths": partial(indexed_attention, 1, 262144, 15),
    "full attention, 1024 rows": full_attention,
    "add and norm, 512 rows": partial(fused_add_norm, 512),
    "delta rule, 256 rows": partial(delta_rule, 256),
    "sample greedy, 256 rows": partial(sample, 256, None),
    "sample top-p, 256 rows": partial(sample, 256, 0.95),
    "head, top-p, 1 row": partial(lm_head_sample, 1, HIDDEN, 0.95),
    "head, top-p, 64 rows": partial(lm_head_sample, 64, HIDDEN, 0.95),
    "narrow head, greedy, 256 rows": partial(lm_head_sample, 256, 64, None),
    "narrow head, top-p, 256 rows": partial(lm_head_sample, 256, 64, 0.95),
}
