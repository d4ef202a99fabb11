"""Granite MoE."""

from torch import Tensor

from daybreak_core.architectures.families import granitemoe
from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.layers.context import Residual
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts
from daybreak_engine.models.llama import Llama
from daybreak_engine.weights.parameters import Scope


class GraniteMoe(Llama):
    spec: granitemoe.GraniteMoe

    def __init__(self, root: Scope, spec: granitemoe.GraniteMoe) -> None:
        super().__init__(root, spec)
        self.residual_scale = spec.residual_scale

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        spec = self.spec
        return MixtureOfExperts(scope / "block_sparse_moe", spec.hidden_size, spec.moe, router="router.layer")

    def embed(self, batch: Batch) -> Residual:
        return [self.ops.scale(self.embedding(batch), self.spec.embedding_scale)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.scale(super().logits(hidden), 1 / self.spec.logits_divisor)
