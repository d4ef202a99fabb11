"""Kimi Delta Attention."""

from torch import Tensor

from engine.layers.basic import Linear, Projections, RmsNorm
from engine.layers.context import Context
from engine.parameters import Scope, Source
from families.layers import SIGMOID_GATE, Kda
from quant.schemes import Precision


class DeltaAttention:
    def __init__(self, scope: Scope, hidden: int, spec: Kda, layer: int) -> None:
        self.ops, self.spec, self.layer = scope.ops, spec, layer
        heads, size, width = spec.heads, spec.head_size, spec.heads * spec.head_size
        gate = {"g_proj": width} if spec.full_rank_gate else {"g_a_proj": size}
        self.inputs = Projections(scope, hidden, {f"{part}_proj": width for part in "qkv"} | gate)
        self.widen_gate = (
            None if spec.full_rank_gate else Linear((scope / "g_b_proj").at(Precision.HIGH), size, width)
        )
        filters = (scope.source(f"{part}_conv1d.weight", width, 1, spec.taps) for part in "qkv")
        self.taps = scope.joined(*filters, transposed=True)

        # An error in a gate would stay in the state.
        exact = scope.at(Precision.FLOAT)
        self.gates = Projections(exact, hidden, {"f_a_proj": size, "b_proj": heads})
        self.widen_decay = Linear(exact / "f_b_proj", size, width)
        self.log_rates = scope.joined(Source(scope.prefix + "A_log", (heads,), padded=True))
        self.decay_bias = scope.array("dt_bias", width)

        self.norm = RmsNorm(scope / "o_norm", size, spec.norm_eps)
        self.output = Linear(scope / "o_proj", width, hidden)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        ops, spec, batch = self.ops, self.spec, context.batch
        by_head, width = (spec.heads, spec.head_size), spec.heads * spec.head_size
        inputs = self.inputs.joined(x)
        qkv, gate = inputs[:, : 3 * width], inputs[:, 3 * width :]
        qkv = ops.convolve(qkv, self.taps.value, batch.state[f"{self.layer}.convolution"], batch)
        q, k, v = qkv.unflatten(1, (3, *by_head)).unbind(1)
        narrow_decay, strength = self.gates(x)
        decay = self.widen_decay(narrow_decay).unflatten(1, by_head)
        state = batch.state[f"{self.layer}.recurrent"]
        mixed = ops.delta_rule(
            q,
            k,
            v,
            decay,
            strength,
            self.log_rates.value,
            self.decay_bias.value,
            spec.decay_bound,
            state,
            batch,
        )
        gate = self.widen_gate(gate) if self.widen_gate else gate
        return self.output(ops.glu(gate, self.norm(mixed.unflatten(1, by_head)), SIGMOID_GATE))
