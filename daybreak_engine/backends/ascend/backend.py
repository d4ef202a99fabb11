"""The operators on an Ascend NPU.

Activations stay float32 between operators. Matrix products and attention run in the KV type.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, SWIGLU, Gating, Routing
from daybreak_core.architectures.state import StateLayout
from daybreak_core.settings import Settings
from daybreak_engine.backends import delta_rule
from daybreak_engine.backends.accelerator import Accelerator
from daybreak_engine.backends.ascend import attention, recurrent, weights
from daybreak_engine.backends.ascend.device import open_device
from daybreak_engine.backends.ascend.graphs import Graphs
from daybreak_engine.backends.ascend.plan import PAGE_TOKENS, Plan
from daybreak_engine.backends.ascend.tensors import cast, filled, npu, write_rows
from daybreak_engine.backends.ascend.weights import Weight
from daybreak_engine.backends.forward_batch import Batch, Int8Pages, Pages
from daybreak_engine.backends.graphs import GraphBackend
from daybreak_engine.backends.reference import Backend, PackedMatrices
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.numerics import Numerics
from quant.schemes import ZERO_POINTS, QuantizedMatrix

# The reference's are a torch call or two each, which torch_npu sends to CANN's own kernels.
NATIVE = ("take_rows", "put_rows", "copy", "scale", "add", "layer_norm", "activate", "hadamard")
INT8_PAGES = "--kv-cache-dtype int8"


def open_ascend(settings: Settings) -> Backend:
    device = open_device()
    return AscendBackend(device, Accelerator(device, torch.get_device_module("npu")))


class AscendBackend(GraphBackend):
    name = "ascend"
    format_extras = (ZERO_POINTS,)
    packing_version = 1
    page_tokens = PAGE_TOKENS
    pads_steps = True
    largest_state = 2**31 - 1
    _graphs: Graphs

    def __init__(self, device: torch.device, accelerator: Accelerator) -> None:
        super().__init__(device, accelerator)
        self._graphs = Graphs(accelerator)
        self._kv_dtype = torch.bfloat16
        # What the layers of the present step share.
        self._plan: Plan | None = None
        self._turns: dict[bool, tuple[Tensor, Tensor, Tensor]] = {}

    @property
    def fallbacks(self) -> list[str]:
        return [name for name in super().fallbacks if name not in NATIVE]

    def prepare(self, numerics: Numerics) -> None:
        self._kv_dtype = numerics.kv_dtype

    def pools(self, layout: StateLayout, dtype: torch.dtype, pages: int, slots: int) -> DevicePools:
        pools = DevicePools(layout, dtype, pages, slots, PAGE_TOKENS, self.device, self.accelerator)
        pools.extra_page_bytes = attention.zero_key_bytes(layout, dtype)
        return pools

    def pack(self, matrix: Tensor | QuantizedMatrix, gated: bool) -> dict[str, Tensor]:
        if isinstance(matrix, QuantizedMatrix) and matrix.format.bits == 4:
            return weights.pack(matrix)
        return super().pack(matrix, gated)

    def bind(self, packed: PackedMatrices) -> Weight:
        if self._is_blocked("linear", weights.obstacle(packed)):
            return weights.ReferenceWeight(packed, self.device, super().linear)
        if packed.format is None:
            return weights.FloatWeight(packed, self.device)
        dtype = torch.float16 if self._kv_dtype == torch.float16 else torch.bfloat16
        if (packed.format.bits, packed.format.activation_bits) == (8, 8):
            return weights.IntegerWeight(packed, dtype, self.device)
        return weights.ExpandedWeight(packed, dtype, self.device)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        def afresh() -> Plan | None:
            """A capture must compute all that it reads, and later steps must not read its memory."""
            self._plan, self._turns = None, {}
            try:
                step()
                return self._plan
            finally:
                self._plan, self._turns = None, {}

        return self._graphs.record(afresh)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        if weight is None:
            weight = filled(x.shape[-1:], 1, x.dtype, x.device)
        normed: Tensor = npu.npu_rms_norm(x.contiguous(), weight, eps)[0]
        return normed.flatten(1)

    def add_norm(
        self,
        x: Tensor,
        y: Tensor,
        y_factor: float,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        reader: Any = None,
    ) -> tuple[Tensor, Tensor]:
        if bias is not None:
            return super().add_norm(x, y, y_factor, weight, bias, eps)
        y = y if y_factor == 1 else y * y_factor
        normed, _, total = npu.npu_add_rms_norm(x.contiguous(), y.contiguous(), weight, eps)
        return total, normed

    def glu(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        gate = gate.flatten(1)
        if gating == SIGMOID_GATE:
            return gate.sigmoid() * up
        if self._is_blocked("glu", _gating_obstacle(gating)):
            return super().glu(gate, up, gating)
        return _swiglu(torch.cat([gate, up], dim=1), gating)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if weight.count == 1:
            product = weight(x.flatten(1))
        else:  # Each head is an expert that all rows choose.
            counts = torch.full((weight.count,), len(x), dtype=torch.int64, device=x.device)
            product = weight(x.transpose(0, 1).flatten(0, 1), counts)
            product = product.unflatten(0, (weight.count, -1)).transpose(0, 1).flatten(1)
        product = cast(product, torch.float32)
        return product if bias is None else product + bias

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self._is_blocked("route", _routing_obstacle(logits.shape[1], routing, bias)):
            return super().route(logits, routing, bias)
        shares, chosen, _ = npu.npu_moe_gating_top_k(
            logits.contiguous(),
            routing.active,
            bias=bias,
            k_group=routing.active_groups,
            group_count=routing.groups,
            group_select_mode=int(routing.groups > 1),  # 1 is a group's two best scores together.
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale,
        )
        # The operator always normalizes sigmoids, and never a softmax.
        if routing.sigmoid and not routing.normalize:
            shares = logits.gather(1, chosen.long()).sigmoid() * routing.scale
        elif routing.normalize and not routing.sigmoid:
            shares = shares * (routing.scale / shares.sum(1, keepdim=True))
        return shares, chosen

    def experts(
        self, x: Tensor, shares: Tensor, chosen: Tensor, gate_up: Weight, down: Weight, gating: Gating
    ) -> Tensor:
        skipped, count = chosen < 0, gate_up.count
        rows, places, counts, row_scales = npu.npu_moe_init_routing_v2(
            gate_up.prepare(x),
            chosen.masked_fill(skipped, count),  # An id must not be negative, but may be out of the range.
            active_num=chosen.numel(),
            expert_num=count + 1,
            active_expert_range=[0, count],
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1 if isinstance(gate_up, weights.IntegerWeight) else -1,
        )
        if isinstance(gate_up, weights.IntegerWeight):
            both = gate_up.multiply_codes(rows, row_scales, counts)
        else:
            both = gate_up.multiply(rows, counts)
        if _gating_obstacle(gating) or "glu" in vars(self):  # A failed probe puts the reference's there.
            gate, up = both.float().chunk(2, dim=1)
            hidden = self.glu(gate, up, gating)
        else:
            hidden = _swiglu(both.contiguous(), gating)
        results = down(hidden, counts).contiguous()
        # A skipped choice takes no share of one of its own row's results, since 0 times another row's NaN
        # would spread it. Only a row that skips them all has none.
        places = places.view(chosen.shape)
        places = torch.where(skipped, places.amax(1, keepdim=True).clamp_min(0), places)
        total: Tensor = npu.npu_moe_token_unpermute(
            results, places.flatten(), shares.masked_fill(skipped, 0).to(results.dtype)
        )
        return total.float().masked_fill(skipped.all(1, keepdim=True), 0)

    def rotate(self, x: Tensor, angles: Tensor, neighbours: bool = False) -> None:
        heads, width = x.shape[1], angles.shape[1]
        if self._is_blocked(
            "rotate", f"{heads} heads of size {width}" if heads >= 1000 or width >= 896 else None
        ):
            return super().rotate(x, angles, neighbours)
        if neighbours not in self._turns or self._turns[neighbours][0] is not angles:
            cos, sin = (
                torch.stack([half, half], dim=2 if neighbours else 1).view(1, -1, 1, width)
                for half in angles.chunk(2, dim=1)
            )
            self._turns[neighbours] = angles, cos, sin
        turned, (_, cos, sin) = x[None, ..., :width], self._turns[neighbours]
        turned.copy_(
            npu.npu_rotary_mul(turned.contiguous(), cos, sin, "interleave" if neighbours else "half")
        )
        return None

    def store(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        if isinstance(pages, Int8Pages):
            self.fall_back("store", INT8_PAGES)
            return super().store(x, pages, batch)
        return _store(x, pages, self._planned(batch))

    def store_pooled(
        self, keys: Tensor, gates: Tensor, gate_bias: Tensor, open_pools: Tensor, pages: Tensor, batch: Batch
    ) -> None:
        """All rows of a pool write the same values: its key, or if it is unfinished, what was there."""
        plan, pool = self._planned(batch), len(gate_bias)
        pooled = recurrent.pooled_keys(keys, gates, gate_bias, open_pools, plan)
        stored = pages.transpose(1, 2).view(-1, keys.shape[1]).index_select(0, plan.entries(pages.shape[2]))
        is_finished = batch.positions // pool < (plan.lengths // pool).index_select(0, plan.sequences)
        _store(torch.where(is_finished[:, None], pooled, stored.float()), pages, plan)

    def paged_attention(
        self, queries: Tensor, keys: Pages, values: Pages, batch: Batch, scale: float
    ) -> Tensor:
        if isinstance(keys, Int8Pages) or isinstance(values, Int8Pages):
            self.fall_back("paged_attention", INT8_PAGES)
            return super().paged_attention(queries, keys, values, batch, scale)
        _, kv_heads, _, size = keys.shape
        obstacle = attention.head_obstacle(keys.dtype, queries.shape[1] // size, kv_heads, size)
        if self._is_blocked("paged_attention", obstacle):
            return super().paged_attention(queries, keys, values, batch, scale)
        return attention.paged(queries, keys, values, self._planned(batch), scale).float()

    def full_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_size: int, scale: float
    ) -> Tensor:
        heads, kv_heads = queries.shape[1] // head_size, keys.shape[1] // head_size
        obstacle = attention.head_obstacle(self._kv_dtype, heads, kv_heads, head_size + -head_size % 16)
        if self._is_blocked("full_attention", obstacle):
            return super().full_attention(queries, keys, values, head_size, scale)
        return attention.full(queries, keys, values, head_size, scale, self._kv_dtype).float()

    def select(self, queries: Tensor, head_weights: Tensor, keys: Tensor, batch: Batch, count: int) -> Tensor:
        if self._is_blocked("select", attention.index_obstacle(queries, keys, count)):
            return super().select(queries, head_weights, keys, batch, count)
        return attention.select(queries, head_weights, keys, self._planned(batch), count)

    def latent_attention(
        self,
        queries: Tensor,
        extra_queries: Tensor | None,
        latents: Pages,
        extra_keys: Tensor | None,
        batch: Batch,
        selection: Tensor | None,
        scale: float,
    ) -> Tensor:
        if isinstance(latents, Int8Pages):
            self.fall_back("latent_attention", INT8_PAGES)
            return super().latent_attention(
                queries, extra_queries, latents, extra_keys, batch, selection, scale
            )
        parts = queries, extra_queries, latents, extra_keys
        if self._is_blocked("latent_attention", attention.latent_obstacle(queries, latents, extra_keys)):
            return super().latent_attention(*parts, batch, selection, scale)
        return attention.latent(*parts, self._planned(batch), selection, scale).float().flatten(1)

    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: Batch) -> Tensor:
        return recurrent.convolve(x, taps, history, self._planned(batch))

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decay_logits: Tensor,
        strength_logits: Tensor,
        log_rates: Tensor,
        decay_bias: Tensor,
        decay_bound: float | None,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        gates = decay_logits, strength_logits, log_rates, decay_bias, decay_bound
        return recurrent.delta_rule(
            delta_rule.prepare(queries, keys, values, *gates), state, self._planned(batch)
        )

    def _planned(self, batch: Batch) -> Plan:
        if self._plan is None or not self._plan.describes(batch):
            self._plan = Plan(batch)
        return self._plan

    def _is_blocked(self, operator: str, obstacle: str | None) -> bool:
        if obstacle:
            self.fall_back(operator, obstacle)
        return obstacle is not None


def _store(x: Tensor, pages: Tensor, plan: Plan) -> None:
    limit = torch.finfo(pages.dtype).max
    write_rows(pages.transpose(1, 2), plan.entries(pages.shape[2]), x.clamp(-limit, limit).to(pages.dtype))


def _gating_obstacle(gating: Gating) -> str | None:
    if gating.activation != "silu":
        return gating.activation
    return None if gating.gate_limit == gating.up_limit else "unequal limits"


def _swiglu(both: Tensor, gating: Gating) -> Tensor:
    out: Tensor = (
        npu.npu_swiglu(both)
        if gating == SWIGLU
        else npu.npu_clipped_swiglu(both, alpha=1.0, limit=gating.gate_limit, bias=0.0, interleaved=False)
    )
    return out


def _routing_obstacle(experts: int, routing: Routing, bias: Tensor | None) -> str | None:
    members = experts // routing.groups
    if members <= 2 or math.ceil(members / 32) * 32 * routing.groups > 2048:
        return f"{routing.groups} x {members} experts"
    # The operator would add the bias, and rank the groups, after the softmax.
    return (
        "a softmax with bias or groups"
        if not routing.sigmoid and (bias is not None or routing.groups > 1)
        else None
    )
