"""Grouped-query attention with rotary positions."""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.layers.basic import Linear, Projections, RmsNorm
from engine.parameters import Scope
from families.llama import GroupedAttention
from families.rope import Rope


class Rotary:
    """A step's angles are computed once, for all layers: a table for a million positions would be large."""

    def __init__(self, scope: Scope, rope: Rope) -> None:
        self.ops, self.magnitude = scope.ops, rope.magnitude
        self.frequencies = torch.tensor(rope.frequencies, device=scope.ops.device)

    def __call__(self, batch: Batch) -> Tensor:
        return self.ops.rotary_angles(batch.positions, self.frequencies, self.magnitude)


class Attention:
    def __init__(self, scope: Scope, hidden: int, spec: GroupedAttention, layer: int) -> None:
        self.ops, self.spec, self.layer = scope.ops, spec, layer
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self.qkv = Projections(
            scope, hidden, {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}, spec.qkv_bias
        )
        if spec.head_norm_eps is not None:
            self.query_norm = RmsNorm(scope / "q_norm", spec.head_size, spec.head_norm_eps)
            self.key_norm = RmsNorm(scope / "k_norm", spec.head_size, spec.head_norm_eps)
        self.output = Linear(scope / "o_proj", width, hidden, spec.output_bias)

    def __call__(self, x: Tensor, batch: Batch, angles: Tensor) -> Tensor:
        ops, spec = self.ops, self.spec
        keys, values = batch.state[f"{self.layer}.keys"], batch.state[f"{self.layer}.values"]
        q, k, v = self.qkv(x)
        by_head = (-1, spec.head_size)
        if spec.head_norm_eps is not None:
            q, k = self.query_norm(q.unflatten(1, by_head)), self.key_norm(k.unflatten(1, by_head))
        ops.rotate(q.unflatten(1, by_head), angles)
        ops.rotate(k.unflatten(1, by_head), angles)
        ops.store(k, keys, batch)
        ops.store(v, values, batch)
        return self.output(ops.paged_attention(q, keys, values, batch, spec.scale))
