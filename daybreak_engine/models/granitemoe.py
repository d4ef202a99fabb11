"""Implements Granite MoE."""

from daybreak_core.architectures.families import granitemoe
from daybreak_core.architectures.layers import Moe
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.layers.basic import LmHead
from daybreak_engine.layers.context import Residual
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models.decoder import DecoderModel


class GraniteMoeModel(DecoderModel):
    """Implements Granite MoE: the standard decoder with scaled embeddings and logits.

    It also reads the experts from the tensor names that Granite's checkpoints use.
    """

    spec: granitemoe.GraniteMoe

    def build_moe(self, scope: WeightScope, moe: Moe) -> FeedForward:
        return MixtureOfExperts(scope / "block_sparse_moe", self.spec.hidden_size, moe, router="router.layer")

    def embed(self, batch: ForwardBatch) -> Residual:
        return [self.ops.scale(self.embedding(batch), self.spec.embedding_scale)]

    def build_head(self, scope: WeightScope) -> LmHead:
        return LmHead(scope, self.spec.hidden_size, self.spec.vocab_size, 1 / self.spec.logits_divisor)
