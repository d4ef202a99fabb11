"""Implements the NVIDIA GPU backend, which maps each model operator to a Triton or torch kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from daybreak_core.architectures.layers import Gating, Routing
from daybreak_core.architectures.state import StateLayout
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.forward_batch import ForwardBatch, Pages
from daybreak_engine.backends.graphs import GraphBackend
from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingOptions, SamplingState, VocabShard
from daybreak_engine.backends.triton import weights
from daybreak_engine.backends.triton.graphs import CudaGraphs
from daybreak_engine.backends.triton.kernels import (
    activations,
    attention,
    delta_rule,
    indexer,
    logprobs,
    matmul,
    residuals,
    sampling,
    state,
)
from daybreak_engine.backends.triton.kernels import routing as router
from daybreak_engine.backends.triton.kernels.activations import InputFormat, QuantizedInput
from daybreak_engine.backends.triton.kernels.common import GpuProperties, as_rows
from daybreak_engine.backends.triton.weights import Weight
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.numerics import Numerics
from quant.schemes import ZERO_POINTS, QuantizedMatrix

# These operators keep the reference code and are not reported as fallbacks. Each is a few torch kernels with
# no host-device sync, and runs once or twice in a step.
LEFT_TO_TORCH = ("take_rows", "put_rows", "copy", "scale", "activate", "rotary_cos_sin", "hadamard")


class TritonBackend(GraphBackend):
    """Runs the operators on an NVIDIA GPU, or on the CPU in Triton's interpreter.

    `Backend` documents what each operator computes.
    """

    name = "triton"
    format_extras = (ZERO_POINTS,)
    packing_version = 1
    # The kernels skip the options that a row does not use, so variants only save launches and collectives.
    sampling_variants = (
        SamplingOptions.RANDOM,
        SamplingOptions.ALL & ~SamplingOptions.LOGPROBS,
        SamplingOptions.ALL,
    )
    _graphs: CudaGraphs | None

    def __init__(
        self, device: torch.device, gpu: GpuProperties, accelerator: Accelerator | None = None
    ) -> None:
        super().__init__(device, accelerator)
        self._gpu = gpu
        self._graphs = CudaGraphs(self.accelerator) if self.accelerator else None
        self.pads_steps = self._graphs is not None
        self._attention_dtype = torch.bfloat16
        # The latest output of `fused_add_norm`, with its quantized copy for the matmul that follows.
        self._last_norm: tuple[Tensor, InputFormat, QuantizedInput] | None = None

    def __str__(self) -> str:
        is_real = self.device.type == "cuda"
        place = f"on {torch.cuda.get_device_name(self.device)}" if is_real else "in Triton's interpreter"
        return f"{super().__str__()} {place}"

    @property
    def fallbacks(self) -> list[str]:
        return [name for name in super().fallbacks if name not in LEFT_TO_TORCH]

    def prepare(self, numerics: Numerics) -> None:
        self._attention_dtype = numerics.kv_dtype

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> Pools:
        """Allocate the KV cache (`pages` pages) and the recurrent state (`slots` sequences' worth).

        The GPU's memory layout is used even when the kernels run on the CPU in Triton's interpreter.
        """
        return DevicePools(layout, dtype, pages, slots, self.page_tokens, self.device, self.accelerator)

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        return weights.pack(matrix)

    def bind(self, packed: PackedMatrices) -> Weight:
        return weights.bind(packed, self.device)

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._graphs.capture_graph(step) if self._graphs else super().capture_graph(step)

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        return torch.add(x, y, alpha=y_factor)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return activations.normalize(x, weight, None, eps)[1]

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return activations.normalize(x, weight, bias, eps)[1]

    def fused_add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        consumer_weight: Any = None,
    ) -> tuple[Tensor, Tensor]:
        input_format = consumer_weight.input_format if isinstance(consumer_weight, Weight) else None
        total, norm, quantized = activations.normalize(x, weight, bias, eps, y, y_factor, input_format)
        self._last_norm = (norm, input_format, quantized) if input_format and quantized else None
        return total, norm

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        return activations.glu(gate.flatten(1), up, gating)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return matmul.multiply(self._quantized(x, weight), weight, bias, self._gpu)

    def select_experts(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return router.select_experts(logits, routing, bias)

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Weight, down: Weight, gating: Gating
    ) -> Tensor:
        topk_weights, topk_ids, pairs = topk_weights.contiguous(), topk_ids.contiguous(), topk_ids.numel()
        groups = router.group_by_expert(topk_ids, gate_up.matrices)
        both = matmul.multiply_grouped(self._quantized(x, gate_up), gate_up, groups, pairs, self._gpu)
        gate, up = both.chunk(2, dim=1)
        inner = activations.quantize_inputs(gate, down.input_format, up, gating, topk_ids)
        return router.moe_sum(
            matmul.multiply_grouped(inner, down, groups, pairs, self._gpu), topk_weights, topk_ids
        )

    def apply_rotary_emb(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        state.apply_rotary_emb(x, cos_sin, interleaved)

    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: ForwardBatch) -> None:
        state.reshape_and_cache(x, pages, batch)

    def pool_and_cache(
        self,
        keys: Tensor,
        gates: Tensor,
        gate_bias: Tensor,
        open_pools: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> None:
        state.pool_and_cache(keys, gates, gate_bias, open_pools, pages, batch)

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> Tensor:
        by_head = queries.unflatten(1, (-1, keys.shape[3]))
        return attention.attend(
            by_head, None, keys, values, None, batch, None, scale, self._attention_dtype, self._gpu
        )

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        """Return bidirectional attention from torch's SDPA, computed in the KV cache's dtype.

        The inputs are cast because SDPA's FlashAttention kernel takes only 16-bit dtypes.
        """
        q, k, v = (
            x.to(self._attention_dtype).view(1, len(x), -1, head_size).transpose(1, 2)
            for x in (queries, keys, values)
        )
        return F.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1).flatten(1).float()

    def indexer_topk(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: ForwardBatch, count: int
    ) -> Tensor:
        pool = self.page_tokens // keys.shape[2]
        is_reused = self._graphs is not None and self._graphs.is_capturing
        longest = None if is_reused or batch.extents is None else int(batch.extents.lengths.max())
        return indexer.indexer_topk(queries, head_weights, keys, batch, count, pool, longest, self._gpu)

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
        return attention.attend(
            queries,
            q_pe,
            latents,
            None,
            k_pe,
            batch,
            topk_indices,
            scale,
            self._attention_dtype,
            self._gpu,
        )

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return state.causal_conv1d(x, conv_weight, conv_state, batch)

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
        gates = delta_rule.Gates(as_rows(decay_logits), as_rows(beta_logits), a_log, dt_bias)
        return delta_rule.delta_rule(queries, keys, values, gates, decay_bound, state, batch)

    def weighted_sum(self, parts: Sequence[Tensor], weights: Tensor) -> Tensor:
        return residuals.weighted_sum(parts, weights)

    def attention_residual_weights(
        self, parts: Sequence[Tensor], norm: Tensor, query: Tensor, eps: float
    ) -> Tensor:
        return residuals.attention_residual_weights(parts, norm, query, eps)

    def hyper_connection_weights(
        self, logits: Tensor, scales: Tensor, bias: Tensor, streams: int, iterations: int, eps: float
    ) -> Tensor:
        return residuals.hyper_connection_weights(logits, scales, bias, streams, iterations, eps)

    def sample(
        self, logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard, out: Tensor
    ) -> None:
        out.copy_(sampling.sample(logits, batch, state, shard))

    def logprobs(self, logits: Tensor, token_ids: Tensor, shard: VocabShard, out: Tensor) -> None:
        out.copy_(logprobs.logprobs(logits, token_ids, shard))

    def _quantized(self, x: Tensor, weight: Weight) -> QuantizedInput:
        """Return the activations `x` quantized for a matmul with `weight`.

        If the preceding `fused_add_norm` already quantized `x` to the right format, its result is reused.
        """
        if self._last_norm and self._last_norm[0] is x and self._last_norm[1] == weight.input_format:
            return self._last_norm[2]
        return activations.quantize_inputs(x, weight.input_format)
