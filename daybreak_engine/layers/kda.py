"""Implements Kimi Delta Attention (KDA), the linear attention of Kimi Linear, Kimi K3 and GLM."""

from torch import Tensor

from daybreak_core.architectures.layers import SIGMOID_GATE, Kda
from daybreak_engine.distributed.kv_shards import HeadShard
from daybreak_engine.distributed.placement import ShardedDimension, heads_to_channels
from daybreak_engine.layers.basic import Linear, MergedLinear, RmsNorm
from daybreak_engine.layers.context import ForwardContext
from daybreak_engine.layers.parameters import TensorSlice, WeightScope
from quant.schemes import Precision


class DeltaAttention:
    """Implements linear attention by the gated delta rule, with one decay per key channel.

    In place of a KV cache, each sequence has a convolution state and a recurrent state of fixed size.
    """

    def __init__(self, scope: WeightScope, hidden: int, spec: Kda, layer: int) -> None:
        self.scope, self.spec, self.layer = scope, spec, layer
        size, width = spec.head_size, spec.heads * spec.head_size
        heads = scope.shard(ShardedDimension(spec.heads, "linear attention heads"))
        self.heads, local = len(heads), heads_to_channels(heads, size)
        scope.cuts[f"{layer}.recurrent"] = HeadShard(spec.heads, heads)
        scope.cuts[f"{layer}.convolution"] = HeadShard(spec.heads, heads, axis=1, runs=(1, 1, 1))

        wide = [f"{part}_proj" for part in ("qkvg" if spec.full_rank_gate else "qkv")]
        outputs = dict.fromkeys(wide, width) | ({} if spec.full_rank_gate else {"g_a_proj": size})
        self.inputs = MergedLinear(scope, hidden, outputs, rows=dict.fromkeys(wide, local))
        self.consumer_weight, high = self.inputs.weight, scope.with_precision(Precision.HIGH)
        self.g_b_proj = None if spec.full_rank_gate else Linear(high / "g_b_proj", size, width, rows=local)
        filters = (
            scope.source(f"{part}_conv1d.weight", width, 1, spec.conv_kernel_size).cut(local)
            for part in "qkv"
        )
        self.conv_weight = scope.concatenated(*filters, transposed=True)

        # The gates stay in float, because a quantization error would persist in the recurrent state.
        exact = scope.with_precision(Precision.FLOAT)
        self.gates = MergedLinear(
            exact, hidden, {"f_a_proj": size, "b_proj": spec.heads}, rows={"b_proj": heads}
        )
        self.f_b_proj = Linear(exact / "f_b_proj", size, width, rows=local)
        self.a_log = scope.concatenated(
            TensorSlice(scope.prefix + "A_log", (spec.heads,), padded=True).cut(heads)
        )
        self.dt_bias = scope.concatenated(scope.source("dt_bias", width).cut(local))

        self.norm = RmsNorm(scope / "o_norm", size, spec.norm_eps)
        self.output = Linear(scope / "o_proj", width, hidden, columns=local)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops, spec, batch = self.scope.ops, self.spec, context.batch
        by_head, width = (self.heads, spec.head_size), self.heads * spec.head_size
        inputs = self.inputs.forward_merged(x)
        qkv, gate = inputs[:, : 3 * width], inputs[:, 3 * width :]
        qkv = ops.causal_conv1d(qkv, self.conv_weight.value, batch.state[f"{self.layer}.convolution"], batch)
        q, k, v = qkv.unflatten(1, (3, *by_head)).unbind(1)
        low_rank_decay, beta = self.gates(x)
        decay = self.f_b_proj(low_rank_decay).unflatten(1, by_head)
        state = batch.state[f"{self.layer}.recurrent"]
        attended = ops.delta_rule(
            q,
            k,
            v,
            decay,
            beta,
            self.a_log.value,
            self.dt_bias.value,
            spec.decay_bound,
            state,
            batch,
        )
        gate = self.g_b_proj(gate) if self.g_b_proj else gate
        return self.scope.all_reduce(
            self.output(ops.glu(gate, self.norm(attended.unflatten(1, by_head)), SIGMOID_GATE))
        )
