"""Llama."""

from torch import Tensor

from daybreak_core.architectures.families import llama
from daybreak_core.architectures.layers import Mlp
from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.layers.attention import Attention, Rotary
from daybreak_engine.layers.basic import Embedding, Head, RmsNorm
from daybreak_engine.layers.context import Context, Residual
from daybreak_engine.layers.feed_forward import FeedForward, GatedMlp
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.weights.parameters import Scope


class Layer:
    def __init__(self, scope: Scope, spec: llama.Llama, number: int, feed_forward: FeedForward) -> None:
        sizes = spec.hidden_size, spec.norm_eps
        self.attention = Attention(scope / "self_attn", spec.hidden_size, spec.attention, number)
        self.attention_norm = RmsNorm(scope / "input_layernorm", *sizes, self.attention.reader)
        self.feed_forward = feed_forward
        self.feed_forward_norm = RmsNorm(scope / "post_attention_layernorm", *sizes, feed_forward.reader)


class Llama(LanguageModel):
    layers: list[Layer]
    residual_scale = 1.0

    def __init__(self, root: Scope, spec: llama.Llama, prefix: str = "model") -> None:
        self.ops, self.spec, self.depth = root.ops, spec, spec.layers
        scope, hidden = root / prefix, spec.hidden_size
        self.embedding = Embedding(scope / "embed_tokens", spec.vocab_size, hidden)
        self.rotary = Rotary(scope, spec.attention.rope)
        places = map(scope.layer, range(spec.layers))
        self.layers = [Layer(place, spec, n, self.feed_forward(place, n)) for n, place in enumerate(places)]
        self.head = Head(
            scope / "embed_tokens" if spec.tied_embeddings else root / "lm_head", hidden, spec.vocab_size
        )
        self.norm = RmsNorm(scope / "norm", hidden, spec.norm_eps, self.head.weight)

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        return GatedMlp(scope / "mlp", self.spec.hidden_size, Mlp(self.spec.mlp_size), self.spec.mlp_bias)

    def embed(self, batch: Batch) -> Residual:
        return [self.embedding(batch)]

    def layer(self, number: int, residual: Residual, context: Context) -> Residual:
        layer = self.layers[number]
        x, normed = layer.attention_norm.of_sum(residual, self.residual_scale)
        residual = [x, layer.attention(normed, context)]
        # No state depends on the last feed-forward, so most rows of a prompt never need it.
        return residual if layer is self.layers[-1] else self._feed_forward(layer, residual)

    def finish(self, residual: Residual) -> Tensor:
        return self.ops.add(residual[0], residual[1], self.residual_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        _, normed = self.norm.of_sum(self._feed_forward(self.layers[-1], [hidden]), self.residual_scale)
        return self.head(normed)

    def _feed_forward(self, layer: Layer, residual: Residual) -> Residual:
        x, normed = layer.feed_forward_norm.of_sum(residual, self.residual_scale)
        return [x, layer.feed_forward(normed)]
