"""Kimi Linear, and with attention residuals the text model of Kimi K3."""

from torch import Tensor

from daybreak_core.architectures.families import kimi_linear
from daybreak_core.architectures.layers import Moe
from daybreak_engine.layers.context import Context, Residual
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts, separate_experts
from daybreak_engine.layers.residuals import AttentionResidual
from daybreak_engine.models.hybrid import Hybrid
from daybreak_engine.weights.parameters import Scope


class KimiLinear(Hybrid):
    def __init__(self, root: Scope, spec: kimi_linear.KimiLinear) -> None:
        super().__init__(root, spec)
        self.block = spec.residual_block
        if self.block:
            sizes = spec.hidden_size, spec.norm_eps
            self.mixes = [
                [AttentionResidual(layer.scope, name, *sizes) for name in ("self_attention", "mlp")]
                for layer in self.layers
            ]
            self.last_mix = AttentionResidual(root / "model", "output_attn", *sizes)

    def experts(self, layer: Scope, spec: Moe) -> FeedForward:
        scope = layer / "block_sparse_moe"
        return MixtureOfExperts(
            scope, self.hidden, spec, separate_experts(scope, self.hidden, spec, ("w1", "w3", "w2"))
        )

    def layer(self, number: int, residual: Residual, context: Context) -> Residual:
        if not self.block:
            return super().layer(number, residual, context)
        # The embedding, the sum of each finished block of layers, and last the running sum.
        sums, layer, (attention_mix, mlp_mix) = list(residual), self.layers[number], self.mixes[number]
        attended = layer.attend(attention_mix(sums), context)
        if number % self.block == 0:
            sums.append(attended)
        else:
            sums[-1] = self.ops.add(sums[-1], attended)
        sums[-1] = self.ops.add(sums[-1], layer.feed_forward(mlp_mix(sums)))
        return sums

    def finish(self, residual: Residual) -> Tensor:
        return self.last_mix(residual) if self.block else super().finish(residual)
