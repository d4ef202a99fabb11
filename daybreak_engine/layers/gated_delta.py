"""Implements Gated DeltaNet, the linear attention of Qwen3.5."""

from torch import Tensor

from daybreak_core.architectures.layers import SWIGLU, GatedDelta
from daybreak_engine.distributed.kv_shards import HeadShard
from daybreak_engine.distributed.placement import ShardedDimension, heads_to_channels
from daybreak_engine.layers.basic import Linear, MergedLinear, RmsNorm
from daybreak_engine.layers.context import ForwardContext
from daybreak_engine.layers.parameters import WeightScope
from quant.schemes import Precision


class GatedDeltaNet:
    """Implements linear attention by the gated delta rule, with one decay per head.

    Several value heads share a query and key head. In place of a KV cache, each sequence has a convolution
    state and a recurrent state of fixed size.
    """

    def __init__(self, scope: WeightScope, hidden: int, spec: GatedDelta, layer: int) -> None:
        self.scope, self.spec, self.layer = scope, spec, layer
        size, group = spec.head_size, spec.heads // spec.key_heads
        key_heads = scope.shard(ShardedDimension(spec.key_heads, "key heads of linear attention"))
        heads = heads_to_channels(key_heads, group)
        scope.cuts[f"{layer}.recurrent"] = HeadShard(spec.heads, heads)
        scope.cuts[f"{layer}.convolution"] = HeadShard(spec.key_heads, key_heads, axis=1, runs=(1, 1, group))

        # One tensor holds all the queries, then the keys, then the values.
        starts = {0: key_heads, spec.key_heads: key_heads, 2 * spec.key_heads: heads}
        runs = [
            heads_to_channels(range(start + own.start, start + own.stop), size)
            for start, own in starts.items()
        ]
        self.widths, width, local = list(map(len, runs)), spec.heads * size, heads_to_channels(heads, size)
        outputs = {"in_proj_qkv": spec.conv_dim, "in_proj_z": width}
        self.inputs = MergedLinear(scope, hidden, outputs, rows={"in_proj_qkv": runs, "in_proj_z": local})
        self.consumer_weight = self.inputs.weight
        filters = scope.source("conv1d.weight", spec.conv_dim, 1, spec.conv_kernel_size)
        self.conv_weight = scope.concatenated(*filters.in_runs(runs), transposed=True)

        # The gates stay in float, because a quantization error would persist in the recurrent state.
        exact, gates = scope.with_precision(Precision.FLOAT), ("in_proj_a", "in_proj_b")
        self.gates = MergedLinear(
            exact, hidden, dict.fromkeys(gates, spec.heads), rows=dict.fromkeys(gates, heads)
        )
        self.a_log = scope.concatenated(scope.source("A_log", spec.heads).cut(heads))
        self.dt_bias = scope.concatenated(scope.source("dt_bias", spec.heads).cut(heads))

        self.norm = RmsNorm(scope / "norm", size, spec.norm_eps)
        self.output = Linear(scope / "out_proj", width, hidden, columns=local)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, batch, by_head = self.scope.ops, context.batch, (-1, self.spec.head_size)
        qkv, gate = self.inputs(x)
        qkv = ops.causal_conv1d(qkv, self.conv_weight.value, batch.state[f"{self.layer}.convolution"], batch)
        q, k, v = (part.unflatten(1, by_head) for part in qkv.split_with_sizes(self.widths, dim=1))
        decay, beta = self.gates(x)
        gates = decay[..., None], beta, self.a_log.value, self.dt_bias.value
        attended = ops.delta_rule(q, k, v, *gates, None, batch.state[f"{self.layer}.recurrent"], batch)
        return self.scope.all_reduce(
            self.output(ops.glu(gate, self.norm(attended.unflatten(1, by_head)), SWIGLU))
        )
