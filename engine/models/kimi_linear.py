"""Kimi Linear, and with attention residuals the text model of Kimi K3."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.context import Context
from engine.layers.feed_forward import FeedForward, MixtureOfExperts
from engine.layers.residuals import AttentionResidual
from engine.models.hybrid import Hybrid
from engine.parameters import Scope
from families import kimi_linear
from families.layers import Moe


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
        return MixtureOfExperts(layer / "block_sparse_moe", self.hidden, spec, names=("w1", "w3", "w2"))

    def forward(self, batch: Batch) -> Tensor:
        if not self.block:
            return super().forward(batch)
        # The embedding, the sum of each finished block of layers, and last the running sum.
        sums, context = [self.embedding(batch)], Context(batch, None)
        for number, (layer, (attention_mix, mlp_mix)) in enumerate(zip(self.layers, self.mixes, strict=True)):
            attended = layer.attend(attention_mix(sums), context)
            if number % self.block == 0:
                sums.append(attended)
            else:
                sums[-1] = self.ops.add(sums[-1], attended)
            sums[-1] = self.ops.add(sums[-1], layer.feed_forward(mlp_mix(sums)))
        return self.last_mix(sums)
