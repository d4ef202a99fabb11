"""Implements rotary position embeddings (RoPE) and grouped-query attention over the paged KV cache."""

import math

import torch
from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, GroupedAttention
from daybreak_core.architectures.mrope import AXES
from daybreak_core.architectures.rope import Rope
from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages
from daybreak_engine.distributed.kv_shards import HeadShard
from daybreak_engine.distributed.placement import ShardedDimension, heads_to_channels
from daybreak_engine.layers.basic import Linear, MergedLinear, RmsNorm
from daybreak_engine.layers.context import ForwardContext
from daybreak_engine.layers.context_parallel import ContextParallelAttention
from daybreak_engine.layers.parameters import WeightScope


class RotaryEmbedding:
    """Computes the rotary cosines and sines for a batch's positions, with M-RoPE if the model uses it.

    They are computed once per step for all layers, because a table for a million positions would be large.
    """

    def __init__(self, scope: WeightScope, rope: Rope) -> None:
        self.ops, self.magnitude, device = scope.ops, rope.magnitude, scope.ops.device
        self.frequencies = torch.tensor(rope.frequencies, device=device)
        if rope.axes:
            uses_axis = torch.tensor(rope.axes, device=device) == torch.arange(AXES, device=device)[:, None]
            self.frequencies_by_axis = self.frequencies * uses_axis

    def __call__(self, batch: ForwardBatch) -> Tensor:
        if batch.mrope_positions is None:
            return self.ops.rotary_cos_sin(batch.positions, self.frequencies, self.magnitude)
        return self.ops.rotary_cos_sin(batch.mrope_positions, self.frequencies_by_axis, self.magnitude)


class Attention:
    """Implements grouped-query attention, from the QKV projection to the output projection.

    It applies RoPE and writes the step's keys and values to the KV cache. Tensor parallelism divides the
    heads among the ranks, and the output is all-reduced. `layer` is the layer's index, which names its KV
    cache.
    """

    def __init__(self, scope: WeightScope, hidden: int, spec: GroupedAttention, layer: int) -> None:
        self.scope, self.spec, self.layer, size = scope, spec, layer, spec.head_size
        width, kv_width = spec.heads * size, spec.kv_heads * size
        local = heads_to_channels(scope.shard(ShardedDimension(spec.heads, "attention heads")), size)
        kv_heads = scope.shard(ShardedDimension(spec.kv_heads, "KV heads", "kv"))
        scope.cuts.update(
            {f"{layer}.{part}": HeadShard(spec.kv_heads, kv_heads) for part in ("keys", "values")}
        )
        copies = 1 + spec.output_gate
        self.qkv = MergedLinear(
            scope,
            hidden,
            {"q_proj": copies * width, "k_proj": kv_width, "v_proj": kv_width},
            spec.qkv_bias,
            {
                "q_proj": heads_to_channels(local, copies),
                "k_proj": heads_to_channels(kv_heads, size),
                "v_proj": heads_to_channels(kv_heads, size),
            },
        )
        self.consumer_weight = self.qkv.weight
        self.context_parallel = ContextParallelAttention(scope.ops, scope.placement.context)
        if spec.head_norm_eps is not None:
            self.query_norm, self.key_norm = (
                RmsNorm(scope / name, size, spec.head_norm_eps, offset=spec.norm_offset)
                for name in ("q_norm", "k_norm")
            )
        self.output = Linear(scope / "o_proj", width, hidden, spec.output_bias, columns=local)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, spec, batch, cos_sin = self.scope.ops, self.spec, context.batch, context.cos_sin
        assert cos_sin is not None
        keys, values = batch.pages(f"{self.layer}.keys"), batch.pages(f"{self.layer}.values")
        q, k, v = self.qkv(x)
        by_head = (-1, spec.head_size)
        if spec.output_gate:
            q, gate = q.unflatten(1, (-1, 2, spec.head_size)).unbind(2)
        if spec.head_norm_eps is not None:
            q, k = self.query_norm(q.view(len(q), *by_head)), self.key_norm(k.unflatten(1, by_head))
        ops.apply_rotary_emb(q.unflatten(1, by_head), cos_sin)
        ops.apply_rotary_emb(k.unflatten(1, by_head), cos_sin)
        scale, block = spec.scale, math.gcd(spec.head_size, 128)
        if isinstance(keys, Int8Pages) and block >= 32:
            # A few outlier channels of a key would set its int8 scale, and leave the others very few levels.
            # A Hadamard transform of queries and keys evens out the channels, and only multiplies each score
            # by `block`.
            q, k, scale = ops.hadamard(q, block), ops.hadamard(k, block), scale / block
        ops.reshape_and_cache(k, keys, batch)
        ops.reshape_and_cache(v, values, batch)
        attend = (self.context_parallel if context.local_batch else ops).paged_attention
        attended = attend(q, keys, values, context.local_batch or batch, scale)
        return self.scope.all_reduce(
            self.output(ops.glu(gate, attended, SIGMOID_GATE) if spec.output_gate else attended)
        )
