"""Grouped-query attention with rotary positions."""

import math

import torch
from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, GroupedAttention
from daybreak_core.architectures.mrope import AXES
from daybreak_core.architectures.rope import Rope
from daybreak_engine.backends.forward_batch import Batch, Int8Pages
from daybreak_engine.distributed.kv_shards import Cut
from daybreak_engine.distributed.placement import Division, scaled
from daybreak_engine.layers.basic import Linear, Projections, RmsNorm
from daybreak_engine.layers.context import Context
from daybreak_engine.layers.context_parallel import SpreadAttention
from daybreak_engine.weights.parameters import Scope


class Rotary:
    """A step's angles are computed once, for all layers: a table for a million positions would be large."""

    def __init__(self, scope: Scope, rope: Rope) -> None:
        self.ops, self.magnitude, device = scope.ops, rope.magnitude, scope.ops.device
        self.frequencies = torch.tensor(rope.frequencies, device=device)
        if rope.axes:
            turns = torch.tensor(rope.axes, device=device) == torch.arange(AXES, device=device)[:, None]
            self.frequencies_by_axis = self.frequencies * turns

    def __call__(self, batch: Batch) -> Tensor:
        if batch.places is None:
            return self.ops.rotary_angles(batch.positions, self.frequencies, self.magnitude)
        return self.ops.rotary_angles(batch.places, self.frequencies_by_axis, self.magnitude)


class Attention:
    def __init__(self, scope: Scope, hidden: int, spec: GroupedAttention, layer: int) -> None:
        self.scope, self.spec, self.layer, size = scope, spec, layer, spec.head_size
        width, kv_width = spec.heads * size, spec.kv_heads * size
        held = scaled(scope.share(Division(spec.heads, "attention heads")), size)
        kv_heads = scope.share(Division(spec.kv_heads, "KV heads", "kv"))
        scope.cuts.update({f"{layer}.{part}": Cut(spec.kv_heads, kv_heads) for part in ("keys", "values")})
        copies = 1 + spec.output_gate
        self.qkv = Projections(
            scope,
            hidden,
            {"q_proj": copies * width, "k_proj": kv_width, "v_proj": kv_width},
            spec.qkv_bias,
            {
                "q_proj": scaled(held, copies),
                "k_proj": scaled(kv_heads, size),
                "v_proj": scaled(kv_heads, size),
            },
        )
        self.reader, self.spread = self.qkv.weight, SpreadAttention(scope.ops, scope.placement.context)
        if spec.head_norm_eps is not None:
            self.query_norm, self.key_norm = (
                RmsNorm(scope / name, size, spec.head_norm_eps, offset=spec.norm_offset)
                for name in ("q_norm", "k_norm")
            )
        self.output = Linear(scope / "o_proj", width, hidden, spec.output_bias, columns=held)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        ops, spec, batch, angles = self.scope.ops, self.spec, context.batch, context.angles
        assert angles is not None
        keys, values = batch.pages(f"{self.layer}.keys"), batch.pages(f"{self.layer}.values")
        q, k, v = self.qkv(x)
        by_head = (-1, spec.head_size)
        if spec.output_gate:
            q, gate = q.unflatten(1, (-1, 2, spec.head_size)).unbind(2)
        if spec.head_norm_eps is not None:
            q, k = self.query_norm(q.view(len(q), *by_head)), self.key_norm(k.unflatten(1, by_head))
        ops.rotate(q.unflatten(1, by_head), angles)
        ops.rotate(k.unflatten(1, by_head), angles)
        scale, block = spec.scale, math.gcd(spec.head_size, 128)
        if isinstance(keys, Int8Pages) and block >= 32:
            # A few channels of a key are far the largest, and would leave the others only a few codes.
            # Mixing the channels evens them out, and changes a score only by the factor `block`.
            q, k, scale = ops.hadamard(q, block), ops.hadamard(k, block), scale / block
        ops.store(k, keys, batch)
        ops.store(v, values, batch)
        attend = (self.spread if context.held else ops).paged_attention
        mixed = attend(q, keys, values, context.held or batch, scale)
        return self.scope.sum(self.output(ops.glu(gate, mixed, SIGMOID_GATE) if spec.output_gate else mixed))
