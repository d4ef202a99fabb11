"""Granite MoE."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.context import Residual
from engine.layers.feed_forward import FeedForward, MixtureOfExperts
from engine.models.llama import Llama
from engine.parameters import Scope
from families import granitemoe
from families.layers import Moe, Routing


class GraniteMoe(Llama):
    spec: granitemoe.GraniteMoe

    def __init__(self, root: Scope, spec: granitemoe.GraniteMoe) -> None:
        super().__init__(root, spec)
        self.residual_scale = spec.residual_scale

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        """One tensor holds every expert's gate over its up, and another the downs."""
        scope, spec = scope / "block_sparse_moe", self.spec
        count, hidden, size, experts = spec.experts, spec.hidden_size, spec.mlp_size, []
        for expert in range(count):
            both = scope.source("input_linear.weight", count, 2 * size, hidden, index=expert)
            down = scope.source("output_linear.weight", count, hidden, size, index=expert)
            experts.append([both.cut(range(size)), both.cut(range(size, 2 * size)), down])
        moe = Moe(count, size, Routing(spec.active_experts))
        return MixtureOfExperts(scope, hidden, moe, experts, router="router.layer")

    def embed(self, batch: Batch) -> Residual:
        return [self.ops.scale(self.embedding(batch), self.spec.embedding_scale)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.scale(super().logits(hidden), 1 / self.spec.logits_divisor)
