"""Implements Kimi Linear. With attention residuals, it is also the text model of Kimi K3."""

from torch import Tensor

from daybreak_core.architectures.families import kimi_linear
from daybreak_core.architectures.layers import Moe
from daybreak_engine.layers.context import ForwardContext, Residual
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts, separate_experts
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.layers.residuals import AttentionResidual
from daybreak_engine.models.decoder import DecoderLayer, DecoderModel


class AttentionResidualLayer(DecoderLayer):
    """Implements a decoder layer whose sublayers read a learned mix of the outputs of earlier layers.

    Consecutive layers form groups of `spec.residual_block` layers. The residual that passes between layers is
    a list of tensors: the embedding, then the summed sublayer outputs of each finished group, and last the
    running sum of the current group.
    """

    def __init__(
        self, scope: WeightScope, spec: kimi_linear.KimiLinear, index: int, mlp: FeedForward
    ) -> None:
        super().__init__(scope, spec, index, mlp)
        assert spec.residual_block
        self.starts_group = index % spec.residual_block == 0
        self.attention_mix = AttentionResidual(scope, "self_attention", spec.hidden_size, spec.norm_eps)
        self.mlp_mix = AttentionResidual(scope, "mlp", spec.hidden_size, spec.norm_eps)

    def forward_attention(self, residual: Residual, context: ForwardContext) -> Residual:
        output = self.attention(self.attention_norm(self.attention_mix(residual)), context)
        return [*residual, output] if self.starts_group else self._add_to_running_sum(residual, output)

    def forward_mlp(self, residual: Residual) -> Residual:
        return self._add_to_running_sum(residual, self.mlp(self.mlp_norm(self.mlp_mix(residual))))

    def _add_to_running_sum(self, residual: Residual, output: Tensor) -> Residual:
        return [*residual[:-1], self.ops.add(residual[-1], output)]


class KimiLinearModel(DecoderModel):
    """Implements Kimi Linear: the standard decoder, reading the experts from Kimi's tensor names.

    If the config enables attention residuals, each sublayer reads a learned mix of earlier layers' outputs.
    """

    spec: kimi_linear.KimiLinear

    def __init__(self, root: WeightScope, spec: kimi_linear.KimiLinear) -> None:
        super().__init__(root, spec)
        if spec.residual_block:
            self.output_mix = AttentionResidual(
                root / "model", "output_attn", spec.hidden_size, spec.norm_eps
            )

    def build_layer(self, scope: WeightScope, index: int) -> DecoderLayer:
        if self.spec.residual_block:
            return AttentionResidualLayer(scope, self.spec, index, self.build_mlp(scope, index))
        return super().build_layer(scope, index)

    def build_moe(self, scope: WeightScope, moe: Moe) -> FeedForward:
        scope, hidden = scope / "block_sparse_moe", self.spec.hidden_size
        return MixtureOfExperts(scope, hidden, moe, separate_experts(scope, hidden, moe, ("w1", "w3", "w2")))

    def final_norm(self, residual: Residual) -> Tensor:
        return super().final_norm([self.output_mix(residual)] if self.spec.residual_block else residual)
