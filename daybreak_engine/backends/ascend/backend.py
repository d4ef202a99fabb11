"""Implements the Ascend NPU backend by mapping most model operators to torch_npu's fused operators.

A call whose shapes or dtypes torch_npu does not support runs the plain-torch reference code instead.
Activations stay in float32 between operators. Attention runs in the KV cache's dtype. A float weight is
multiplied in its own dtype, or in float32 for a router or a gate. Quantized matmuls use float16 if that is
the KV cache's dtype, and otherwise bfloat16.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, SWIGLU, Gating, Routing
from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends import delta_rule
from daybreak_engine.backends.ascend import attention, recurrent, sampling, weights
from daybreak_engine.backends.ascend.device import open_device
from daybreak_engine.backends.ascend.graphs import NpuGraphs
from daybreak_engine.backends.ascend.metadata import PAGE_TOKENS, StepMetadata
from daybreak_engine.backends.ascend.tensors import cast, filled, npu, write_rows
from daybreak_engine.backends.ascend.weights import Weight
from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages, Pages
from daybreak_engine.backends.graphs import GraphBackend
from daybreak_engine.backends.reference import Backend, PackedMatrices
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingState, VocabShard
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.numerics import Numerics
from quant.schemes import ZERO_POINTS, QuantizedMatrix

# These operators keep the reference code and are not reported as fallbacks. Each is a few torch calls,
# which torch_npu runs on CANN's own kernels.
NATIVE = ("take_rows", "put_rows", "copy", "scale", "add", "layer_norm", "activate", "hadamard", "logprobs")
INT8_PAGES = "--kv-cache-dtype int8"


def open_ascend(settings: Settings) -> Backend:
    device = open_device()
    return AscendBackend(device, Accelerator(device, torch.get_device_module("npu")))


class AscendBackend(GraphBackend):
    """Runs the model's operators on an Ascend NPU, with the fused operators of an Atlas A2 or A3.

    Calls that those chips do not support fall back to the base class, `Backend`, which also documents what
    each operator computes.
    """

    name = "ascend"
    format_extras = (ZERO_POINTS,)  # A checkpoint's static activation scales are replaced by per-token ones.
    packing_version = 1
    page_tokens = PAGE_TOKENS
    pads_steps = True
    largest_state = 2**31 - 1
    _graphs: NpuGraphs

    def __init__(self, device: torch.device, accelerator: Accelerator) -> None:
        super().__init__(device, accelerator)
        self._graphs = NpuGraphs(accelerator)
        self._kv_dtype = torch.bfloat16
        # Computed once per step, and shared by its layers.
        self._metadata: StepMetadata | None = None
        self._rotary_tables: dict[bool, tuple[Tensor, Tensor, Tensor]] = {}

    @property
    def fallbacks(self) -> list[str]:
        return [name for name in super().fallbacks if name not in NATIVE]

    def prepare(self, numerics: Numerics) -> None:
        self._kv_dtype = numerics.kv_dtype

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> DevicePools:
        pools = DevicePools(layout, dtype, pages, slots, PAGE_TOKENS, self.device, self.accelerator)
        pools.extra_page_bytes = attention.zero_k_pe_bytes(layout, dtype)
        return pools

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        if isinstance(matrix, QuantizedMatrix) and matrix.format.bits == 4:
            return weights.pack(matrix)
        return super().pack(matrix, gated)

    def bind(self, packed: PackedMatrices) -> Weight:
        if self._is_blocked("linear", weights.fallback_cause(packed)):
            return weights.ReferenceWeight(packed, self.device, super().linear)
        if packed.format is None:
            return weights.FloatWeight(packed, self.device)
        dtype = torch.float16 if self._kv_dtype == torch.float16 else torch.bfloat16
        if (packed.format.bits, packed.format.activation_bits) == (8, 8):
            return weights.W8A8Weight(packed, dtype, self.device)
        return weights.WeightOnlyQuantWeight(packed, dtype, self.device)

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        def run_without_cached_metadata() -> StepMetadata | None:
            """Run `step`, clearing the cached attention metadata and rotary tables before and after.

            Return the attention metadata that the step computed, or None if it needed none. The first
            clearing makes a captured graph compute every tensor that it reads. The second keeps later steps
            from reading tensors in the graph's memory.
            """
            self._metadata, self._rotary_tables = None, {}
            try:
                step()
                return self._metadata
            finally:
                self._metadata, self._rotary_tables = None, {}

        return self._graphs.capture_graph(run_without_cached_metadata)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        if weight is None:
            weight = filled(x.shape[-1:], 1, x.dtype, x.device)
        normed: Tensor = npu.npu_rms_norm(x.contiguous(), weight, eps)[0]
        return normed.flatten(1)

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
        if bias is not None:
            return super().fused_add_norm(x, y, y_factor, weight, bias, eps)
        y = y if y_factor == 1 else y * y_factor
        normed, _, total = npu.npu_add_rms_norm(x.contiguous(), y.contiguous(), weight, eps)
        return total, normed

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        gate = gate.flatten(1)
        if gating == SIGMOID_GATE:
            return gate.sigmoid() * up
        if self._is_blocked("glu", _gating_fallback_cause(gating)):
            return super().glu(gate, up, gating)
        return _swiglu(torch.cat([gate, up], dim=1), gating)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if weight.count == 1:
            product = weight(x.flatten(1))
        else:  # Use the grouped matmul, treating each head as an expert that every row selects.
            counts = torch.full((weight.count,), len(x), dtype=torch.int64, device=x.device)
            product = weight(x.transpose(0, 1).flatten(0, 1), counts)
            product = product.unflatten(0, (weight.count, -1)).transpose(0, 1).flatten(1)
        product = cast(product, torch.float32)
        return product if bias is None else product + bias

    def select_experts(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._is_blocked("select_experts", _routing_fallback_cause(logits.shape[1], routing, bias)):
            return super().select_experts(logits, routing, bias)
        topk_weights, topk_ids, _ = npu.npu_moe_gating_top_k(
            logits.contiguous(),
            routing.active,
            bias=bias,
            k_group=routing.active_groups,
            group_count=routing.groups,
            group_select_mode=int(routing.groups > 1),  # 1 ranks a group by the sum of its top two scores.
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale,
        )
        # The operator always renormalizes sigmoid weights, and never softmax weights.
        if routing.sigmoid and not routing.normalize:
            topk_weights = logits.gather(1, topk_ids.long()).sigmoid() * routing.scale
        elif routing.normalize and not routing.sigmoid:
            topk_weights = topk_weights * (routing.scale / topk_weights.sum(1, keepdim=True))
        return topk_weights, topk_ids

    def fused_experts(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, gate_up: Weight, down: Weight, gating: Gating
    ) -> Tensor:
        """Run the MoE experts: sort the tokens by expert, apply two grouped matmuls, and restore the order.

        This relies on two behaviours that vllm-ascend and CANN's manual support, although torch_npu's older
        documentation disagrees. First, the per-expert token counts may sum to less than the input's length,
        which happens when some experts are on other ranks. Second, `npu_moe_token_unpermute` accepts int32
        indices and dtypes other than bfloat16.
        """
        skipped, count = topk_ids < 0, gate_up.count
        rows, row_indices, counts, row_scales = npu.npu_moe_init_routing_v2(
            gate_up.prepare(x),
            # The operator rejects negative ids, but skips those outside `active_expert_range`.
            topk_ids.masked_fill(skipped, count),
            active_num=topk_ids.numel(),
            expert_num=count + 1,
            active_expert_range=[0, count],
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1 if isinstance(gate_up, weights.W8A8Weight) else -1,
        )
        if isinstance(gate_up, weights.W8A8Weight):
            gate_and_up = gate_up.multiply_codes(rows, row_scales, counts)
        else:
            gate_and_up = gate_up.multiply(rows, counts)
        # If `glu` failed the start-up probe, an instance attribute replaces it with the reference.
        if _gating_fallback_cause(gating) or "glu" in vars(self):
            gate, up = gate_and_up.float().chunk(2, dim=1)
            hidden = self.glu(gate, up, gating)
        else:
            hidden = _swiglu(gate_and_up.contiguous(), gating)
        results = down(hidden, counts).contiguous()
        # A skipped (token, expert) pair gets weight 0, and points at another result of the same token.
        # Pointing at a different token's result could spread a NaN, because 0 * NaN is NaN. A token whose
        # experts are all skipped has no result to point at, and is zeroed at the end.
        row_indices = row_indices.view(topk_ids.shape)
        row_indices = torch.where(skipped, row_indices.amax(1, keepdim=True).clamp_min(0), row_indices)
        total: Tensor = npu.npu_moe_token_unpermute(
            results, row_indices.flatten(), topk_weights.masked_fill(skipped, 0).to(results.dtype)
        )
        return total.float().masked_fill(skipped.all(1, keepdim=True), 0)

    def apply_rotary_emb(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        heads, width = x.shape[1], cos_sin.shape[1]
        if self._is_blocked(
            "apply_rotary_emb", f"{heads} heads of size {width}" if heads >= 1000 or width >= 896 else None
        ):
            return super().apply_rotary_emb(x, cos_sin, interleaved)
        if interleaved not in self._rotary_tables or self._rotary_tables[interleaved][0] is not cos_sin:
            cos, sin = (
                torch.stack([half, half], dim=2 if interleaved else 1).view(1, -1, 1, width)
                for half in cos_sin.chunk(2, dim=1)
            )
            self._rotary_tables[interleaved] = cos_sin, cos, sin
        rotated, (_, cos, sin) = x[None, ..., :width], self._rotary_tables[interleaved]
        rotated.copy_(
            npu.npu_rotary_mul(rotated.contiguous(), cos, sin, "interleave" if interleaved else "half")
        )
        return None

    def reshape_and_cache(self, x: Tensor, pages: Pages, batch: ForwardBatch) -> None:
        if isinstance(pages, Int8Pages):
            self.fall_back("reshape_and_cache", INT8_PAGES)
            return super().reshape_and_cache(x, pages, batch)
        return _reshape_and_cache(x, pages, self._metadata_for(batch))

    def pool_and_cache(
        self,
        keys: Tensor,
        gates: Tensor,
        gate_bias: Tensor,
        open_pools: Tensor,
        pages: Tensor,
        batch: ForwardBatch,
    ) -> None:
        """Compress each group of consecutive tokens' indexer keys into one key, and write it to `pages`.

        See `Backend.pool_and_cache`. To keep the shapes fixed for graph capture, every token writes to its
        group's cache entry. The token writes the pooled key if the group is complete, and otherwise writes
        back the entry's current contents.
        """
        metadata, pool = self._metadata_for(batch), len(gate_bias)
        pooled = recurrent.pooled_keys(keys, gates, gate_bias, open_pools, metadata)
        stored = (
            pages.transpose(1, 2).view(-1, keys.shape[1]).index_select(0, metadata.entries(pages.shape[2]))
        )
        is_finished = batch.positions // pool < (metadata.lengths // pool).index_select(0, metadata.sequences)
        _reshape_and_cache(torch.where(is_finished[:, None], pooled, stored.float()), pages, metadata)

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: ForwardBatch, scale: float
    ) -> Tensor:
        if isinstance(keys, Int8Pages) or isinstance(values, Int8Pages):
            self.fall_back("paged_attention", INT8_PAGES)
            return super().paged_attention(queries, keys, values, batch, scale)
        _, kv_heads, _, size = keys.shape
        cause = attention.head_fallback_cause(keys.dtype, queries.shape[1] // size, kv_heads, size)
        if self._is_blocked("paged_attention", cause):
            return super().paged_attention(queries, keys, values, batch, scale)
        return attention.paged(queries, keys, values, self._metadata_for(batch), scale).float()

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        heads, kv_heads = queries.shape[1] // head_size, keys.shape[1] // head_size
        cause = attention.head_fallback_cause(self._kv_dtype, heads, kv_heads, head_size + -head_size % 16)
        if self._is_blocked("full_attention", cause):
            return super().full_attention(queries, keys, values, head_size, scale)
        return attention.full(queries, keys, values, head_size, scale, self._kv_dtype).float()

    def indexer_topk(
        self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: ForwardBatch, count: int
    ) -> Tensor:
        if self._is_blocked("indexer_topk", attention.indexer_fallback_cause(queries, keys, count)):
            return super().indexer_topk(queries, head_weights, keys, batch, count)
        return attention.indexer_topk(queries, head_weights, keys, self._metadata_for(batch), count)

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
        if isinstance(latents, Int8Pages):
            self.fall_back("latent_attention", INT8_PAGES)
            return super().latent_attention(queries, q_pe, latents, k_pe, batch, topk_indices, scale)
        parts = queries, q_pe, latents, k_pe
        if self._is_blocked("latent_attention", attention.latent_fallback_cause(queries, latents, k_pe)):
            return super().latent_attention(*parts, batch, topk_indices, scale)
        return attention.latent(*parts, self._metadata_for(batch), topk_indices, scale).float().flatten(1)

    def causal_conv1d(
        self, x: Tensor, conv_weight: Tensor, conv_state: Tensor, batch: ForwardBatch
    ) -> Tensor:
        return recurrent.causal_conv1d(x, conv_weight, conv_state, self._metadata_for(batch))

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
        gates = decay_logits, beta_logits, a_log, dt_bias, decay_bound
        return recurrent.delta_rule(
            delta_rule.prepare(queries, keys, values, *gates), state, self._metadata_for(batch)
        )

    def sample(
        self, logits: Tensor, batch: SamplingBatch, state: SamplingState, shard: VocabShard, out: Tensor
    ) -> None:
        out.copy_(sampling.sample(logits, batch, state, shard))

    def _metadata_for(self, batch: ForwardBatch) -> StepMetadata:
        """Return the attention metadata for `batch`, created once per step and shared by all layers."""
        if self._metadata is None or not self._metadata.describes(batch):
            self._metadata = StepMetadata(batch, self.staging)
        return self._metadata

    def _is_blocked(self, operator: str, cause: str | None) -> bool:
        """Return True if there is a `cause` why the NPU cannot run `operator`, and record it as a fallback.

        On True, the caller must run the plain-torch reference code instead.
        """
        if cause:
            self.fall_back(operator, cause)
        return cause is not None


def _reshape_and_cache(x: Tensor, pages: Tensor, metadata: StepMetadata) -> None:
    limit = torch.finfo(pages.dtype).max
    write_rows(
        pages.transpose(1, 2), metadata.entries(pages.shape[2]), x.clamp(-limit, limit).to(pages.dtype)
    )


def _gating_fallback_cause(gating: Gating) -> str | None:
    """Return why torch_npu's SwiGLU operators cannot compute `gating`, or None if they can."""
    if gating.activation != "silu":
        return gating.activation
    return None if gating.gate_limit == gating.up_limit else "unequal limits"


def _swiglu(gate_and_up: Tensor, gating: Gating) -> Tensor:
    out: Tensor = (
        npu.npu_swiglu(gate_and_up)
        if gating == SWIGLU
        else npu.npu_clipped_swiglu(
            gate_and_up, alpha=1.0, limit=gating.gate_limit, bias=0.0, interleaved=False
        )
    )
    return out


def _routing_fallback_cause(experts: int, routing: Routing, bias: Tensor | None) -> str | None:
    """Return why `npu_moe_gating_top_k` cannot compute `routing`, or None if it can."""
    members = experts // routing.groups
    if members <= 2 or math.ceil(members / 32) * 32 * routing.groups > 2048:
        return f"{routing.groups} x {members} experts"
    # The operator would add the bias, and rank the groups, after the softmax.
    return (
        "a softmax with bias or groups"
        if not routing.sigmoid and (bias is not None or routing.groups > 1)
        else None
    )
