"""Implements `CpuBackend`, which runs the operators with the C++ kernels in native/."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.layers import Activation, Gating, Routing
from daybreak_core.architectures.state import StateLayout
from daybreak_core.errors import SetupError
from daybreak_engine.backends.cpu import _native, packing
from daybreak_engine.backends.cpu.arena import Arena
from daybreak_engine.backends.cpu.graphs import CapturedGraph
from daybreak_engine.backends.cpu.sampling import NativeShards, native_sample
from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages, Pages
from daybreak_engine.backends.reference import Backend, IndexerInputs, PackedMatrices
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, SamplingState, VocabShard
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.kv_cache.mapped_pools import MappedPools, mapped_token_bytes
from daybreak_engine.watchdog import register_kernel_counter
from quant.schemes import QuantizedMatrix


@lru_cache(maxsize=1)
def _native_batch(batch: ForwardBatch) -> _native.Batch:
    return _native.Batch(batch.positions, batch.row_starts, batch.page_table, batch.slots)


def _native_pages(pages: Pages) -> _native.Pages:
    if isinstance(pages, Int8Pages):
        return _native.Pages(pages.codes, pages.scales.view(len(pages.scales), -1))
    return _native.Pages(pages)


@cache
def _native_gating(gating: Gating) -> _native.Gating:
    return _native.Gating(_native.Activation[gating.activation], gating.gate_limit, gating.up_limit)


class CpuBackend(Backend):
    """Implements the operators with batch-invariant C++ kernels, on a pool of `threads` threads.

    An operator's result is allocated from an `Arena`, and filled by the C++ extension. `Backend` documents
    the operators. `instruction_set` selects the kernels, and "auto" means the fastest that the processor
    supports. An unsupported one raises a `SetupError`. If `latent_dir` is given, the MLA latent cache of
    sparse attention layers is kept in a memory-mapped file in that directory.
    """

    name = "cpu"
    packing_version = 2
    sampling_variants = (SamplingOptions.ALL,)  # The kernels read each row's own options.

    def __init__(self, threads: int, instruction_set: str = "auto", latent_dir: Path | None = None) -> None:
        super().__init__(torch.device("cpu"))
        runnable = _native.instruction_sets()
        if instruction_set not in ("auto", *runnable):
            raise SetupError(
                f"--instruction-set is {instruction_set}, but this processor runs only "
                f"{' and '.join(runnable)}. Choose one of those, or leave it out."
            )
        self.instruction_set = runnable[0] if instruction_set == "auto" else instruction_set
        self._machine = _native.Machine(threads, self.instruction_set)
        register_kernel_counter(_native.progress)
        self._latent_dir, self._latents_in_file = latent_dir, latent_dir is not None
        self._arena = Arena()
        self._empty = self._arena.empty
        self._shards = NativeShards()
        self._capturing: CapturedGraph | None = None
        # The last output that `fused_add_norm` quantized, its consumer's weight, and the quantized rows.
        self._quantized: tuple[Tensor, _native.Weight, Tensor] | None = None

    def __str__(self) -> str:
        return f"{super().__str__()} with {self.instruction_set} kernels"

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> Pools:
        # A pipeline stage may have no sparse attention layer, and so nothing to keep in the file.
        if self._latent_dir and mapped_token_bytes(layout, dtype):
            return MappedPools(layout, dtype, pages, slots, self._latent_dir)
        return super().pools(layout, dtype, pages, slots)

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        return packing.pack(matrix, gated)

    def bind(self, packed: PackedMatrices) -> _native.Weight:
        return packing.bind(packed)

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        self._capturing = CapturedGraph(self._machine, self._arena)
        try:
            return self._capturing.capture(step)
        finally:
            self._capturing = None

    def in_torch(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return self._capturing.in_torch(compute, *inputs) if self._capturing else compute(*inputs)

    def take_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        out = self._empty(len(indices), table.shape[1])
        self._machine.take_rows(table, indices, out)
        return out

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> None:
        x[indices] = rows  # A plain copy is exact, and steps with images are never captured.

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._machine.scale(x, 1.0, out)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.scale(x, factor, out)
        return out

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.add(x, y, y_factor, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        out = self._empty(x.shape[0], x.shape[1:].numel())
        self._machine.norm(x, weight, None, eps, False, out)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.norm(x, weight, bias, eps, True, out)
        return out

    def fused_add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        consumer_weight: _native.Weight | None = None,
    ) -> tuple[Tensor, Tensor]:
        total, out, planes = self._empty(*x.shape), self._empty(*x.shape), None
        if consumer_weight and (size := consumer_weight.quantized_bytes(len(x))):
            planes = self._empty(1, size, np.uint8)[0]
            self._quantized = out, consumer_weight, planes
        self._machine.fused_add_norm(
            x, y, y_factor, weight, bias, eps, None if planes is None else consumer_weight, total, out, planes
        )
        return total, out

    def _quantized_input(self, x: Tensor, weight: _native.Weight) -> Tensor | None:
        """Return the quantized copy of `x` that the last `fused_add_norm` made for a matmul with `weight`.

        Return None if there is no such copy, in which case the matmul quantizes `x`.
        """
        last = self._quantized
        return last[2] if last and last[0] is x and last[1] is weight else None

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.activate(x, _native.Activation[activation], out)
        return out

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        out = self._empty(*up.shape)
        self._machine.glu(gate, up, _native_gating(gating), out)
        return out

    def linear(self, x: Tensor, weight: _native.Weight, bias: Tensor | None = None) -> Tensor:
        out = self._empty(x.shape[0], weight.matrices * weight.outputs)
        self._machine.linear(x, weight, bias, out, self._quantized_input(x, weight))
        return out

    def select_experts(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], routing.active
        topk_weights, topk_ids = self._empty(*shape), self._empty(*shape, np.int32)
        rule = _native.Routing(
            routing.sigmoid, routing.normalize, routing.scale, routing.groups, routing.active_groups
        )
        self._machine.select_experts(logits, bias, rule, topk_weights, topk_ids)
        return topk_weights, topk_ids

    def count_experts(self, topk_ids: Sequence[Tensor], is_token: Tensor, counts: Tensor) -> None:
        for layer, ids in enumerate(topk_ids):
            self._machine.count_experts(ids, is_token, counts[layer])

    def fused_experts(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        gate_up: _native.Weight,
        down: _native.Weight,
        gating: Gating,
    ) -> Tensor:
        out = self._empty(len(x), down.outputs)
        self._machine.fused_experts(
            x,
            topk_weights,
            topk_ids,
            gate_up,
            down,
            _native_gating(gating),
            out,
            self._quantized_input(x, gate_up),
        )
        return out

    def rotary_cos_sin(self, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
        rows, pairs = len(positions), frequencies.shape[-1]
        out = self._empty(rows, 2 * pairs)
        self._machine.rotary_cos_sin(positions.view(rows, -1), frequencies.view(-1, pairs), magnitude, out)
        return out

    def apply_rotary_emb(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        self._machine.apply_rotary_emb(x, cos_sin, interleaved)

    def hadamard(self, x: Tensor, block: int) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.hadamard(x, block, out)
        return out

    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: ForwardBatch) -> None:
        self._machine.reshape_and_cache(x, _native_pages(pages), _native_batch(batch))

    def pool_and_cache(
        self,
        keys: Tensor,
        gates: Tensor,
        gate_bias: Tensor,
        open_pools: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> None:
        self._machine.pool_and_cache(
            keys, gates, gate_bias.flatten(), open_pools.flatten(1), pages, _native_batch(batch)
        )

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> Tensor:
        out = self._empty(len(queries), queries.shape[1] // keys.shape[3] * values.shape[3])
        pages = _native_pages(keys), _native_pages(values)
        self._machine.attention(queries, *pages, _native_batch(batch), scale, True, out)
        return out

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        """Return bidirectional attention with no KV cache, as in a vision encoder.

        The keys and values are copied into temporary pages, so that the paged attention kernel can run on
        them with no causal mask.
        """
        (rows, width), tokens = keys.shape, self.page_tokens
        pages = -(-rows // tokens)
        key_pages = self._empty(pages, tokens * width).view(pages, -1, head_size, tokens).transpose(2, 3)
        value_pages = self._empty(pages, tokens * width).view(pages, -1, tokens, head_size)
        positions = torch.arange(rows, dtype=torch.int32)
        row_starts = torch.tensor([0, rows], dtype=torch.int32)
        batch = _native.Batch(positions, row_starts, positions[None, :pages], positions[:1])
        self._machine.reshape_and_cache(keys, _native.Pages(key_pages), batch)
        self._machine.reshape_and_cache(values, _native.Pages(value_pages), batch)
        out = self._empty(*queries.shape)
        self._machine.attention(
            queries, _native.Pages(key_pages), _native.Pages(value_pages), batch, scale, False, out
        )
        return out

    def indexer_topk(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: ForwardBatch, count: int
    ) -> Tensor:
        out = self._empty_topk_indices(len(queries), keys, count)
        self._machine.run(_native.indexer_topk(queries, head_weights, keys, _native_batch(batch), count, out))
        return out

    def _empty_topk_indices(self, rows: int, keys: Tensor, count: int) -> Tensor:
        return self._empty(rows, (count + 1) * (self.page_tokens // keys.shape[2]) - 1, np.int32)

    def latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> Tensor:
        out = self._empty(len(queries), queries.shape[1:].numel())
        parts = queries, q_pe, _native_pages(latents), k_pe, _native_batch(batch)
        self._machine.run(_native.latent_attention(*parts, topk_indices, scale, self._latents_in_file, out))
        return out

    def indexed_attention(
        self,
        index: IndexerInputs,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        topk_indices = self._empty_topk_indices(len(queries), index.keys, index.count)
        step = _native_batch(batch)
        out = self._empty(len(queries), queries.shape[1:].numel())
        parts = queries, q_pe, _native_pages(latents), k_pe, step
        self._machine.indexed_attention(
            _native.indexer_topk(
                index.queries, index.head_weights, index.keys, step, index.count, topk_indices
            ),
            _native.latent_attention(*parts, topk_indices, scale, self._latents_in_file, out),
        )
        return out, topk_indices

    def partial_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> tuple[Tensor, Tensor]:
        rows, heads = len(queries), queries.shape[1] // keys.shape[3]
        out, lse = self._empty(rows, heads * values.shape[3]), self._empty(rows, heads)
        pages = _native_pages(keys), _native_pages(values)
        self._machine.attention(queries, *pages, _native_batch(batch), scale, True, out, lse.view(-1))
        return out, lse

    def partial_latent_attention(
        self,
        queries: Tensor,
        q_pe: Tensor | None,
        latents: Pages,
        k_pe: Tensor | None,
        batch: ForwardBatch,
        topk_indices: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        rows, heads, width = queries.shape
        out, lse = self._empty(rows, heads * width), self._empty(rows, heads)
        parts = queries, q_pe, _native_pages(latents), k_pe, _native_batch(batch)
        self._machine.run(
            _native.latent_attention(*parts, topk_indices, scale, self._latents_in_file, out, lse.view(-1))
        )
        return out, lse

    def indexer_topk_with_scores(self, index: IndexerInputs, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        rows, parts = len(index.queries), (index.queries, index.head_weights, index.keys)
        out, scores = self._empty_topk_indices(rows, index.keys, index.count), self._empty(rows, index.count)
        self._machine.run(
            _native.indexer_topk(*parts, _native_batch(batch), index.count, out, scores.view(-1))
        )
        return out, scores

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        out = self._empty(*x.shape)
        self._machine.causal_conv1d(x, conv_weight, conv_state.flatten(1), _native_batch(batch), out)
        return out

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_logits: Tensor,
        beta_logits: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        decay_bound: float | None,
        state: Tensor,
        batch: ForwardBatch,
    ) -> Tensor:
        out = self._empty(len(values), values.shape[1:].numel())
        gates = decay_logits, beta_logits, a_log, dt_bias, decay_bound
        self._machine.delta_rule(queries, keys, values, *gates, state.flatten(1), _native_batch(batch), out)
        return out

    def weighted_sum(self, parts: Sequence[Tensor], weights: Tensor) -> Tensor:
        out = self._empty(len(weights), weights.shape[1] // len(parts) * parts[0].shape[1])
        self._machine.weighted_sum(parts, weights, out)
        return out

    def attention_residual_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float
    ) -> Tensor:
        out = self._empty(len(parts[0]), len(parts))
        self._machine.attention_residual_weights(parts, norm, query, eps, out)
        return out

    def hyper_connection_weights(
        self, logits: Tensor, scales: Tensor, bias: Tensor, streams: int, iterations: int, eps: float
    ) -> Tensor:
        out = self._empty(*logits.shape)
        self._machine.hyper_connection_weights(logits, scales, bias, streams, iterations, eps, out)
        return out

    def sample(
        self, logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard, out: Tensor
    ) -> None:
        self._machine.run(native_sample(logits, batch, state, self._shards.get(shard), out))

    def logprobs(self, logits: Tensor, token_ids: Tensor, shard: VocabShard, out: Tensor) -> None:
        self._machine.logprobs(logits, token_ids, self._shards.get(shard), out)

    def lm_head_sample(
        self,
        hidden: Tensor,
        weight: _native.Weight,
        scale: float,
        batch: SamplingBatch,
        state: SamplingState,
        shard: VocabShard,
        token_ids: Tensor,
        logprobs: Tensor,
    ) -> None:
        width = weight.outputs
        logits = self._empty(len(hidden), width + -width % _native.LOGIT_PADDING)[:, :width]
        sample = native_sample(logits, batch, state, self._shards.get(shard), token_ids)
        quantized = self._quantized_input(hidden, weight)
        self._machine.lm_head_sample(hidden, weight, scale, sample, logprobs, quantized)
