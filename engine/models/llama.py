"""Llama."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.attention import Attention, Rotary
from engine.layers.basic import Embedding, Linear, RmsNorm
from engine.layers.feed_forward import FeedForward, GatedMlp
from engine.models.base import LanguageModel
from engine.parameters import Scope
from families import llama
from families.layers import Mlp
from quant.schemes import Precision


class Layer:
    def __init__(self, scope: Scope, spec: llama.Llama, number: int, feed_forward: FeedForward) -> None:
        self.attention_norm = RmsNorm(scope / "input_layernorm", spec.hidden_size, spec.norm_eps)
        self.attention = Attention(scope / "self_attn", spec.hidden_size, spec.attention, number)
        self.feed_forward_norm = RmsNorm(scope / "post_attention_layernorm", spec.hidden_size, spec.norm_eps)
        self.feed_forward = feed_forward


class Llama(LanguageModel):
    residual_scale = 1.0

    def __init__(self, root: Scope, spec: llama.Llama, prefix: str = "model") -> None:
        self.ops, self.spec = root.ops, spec
        scope, hidden = root / prefix, spec.hidden_size
        self.embedding = Embedding(scope / "embed_tokens", spec.vocab_size, hidden)
        self.rotary = Rotary(scope, spec.attention.rope)
        places = [scope / "layers" / number for number in range(spec.layers)]
        self.layers = [Layer(place, spec, n, self.feed_forward(place, n)) for n, place in enumerate(places)]
        self.norm = RmsNorm(scope / "norm", hidden, spec.norm_eps)
        head = scope / "embed_tokens" if spec.tied_embeddings else root / "lm_head"
        self.head = Linear(head.at(Precision.HIGH), hidden, spec.vocab_size)

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        return GatedMlp(scope / "mlp", self.spec.hidden_size, Mlp(self.spec.mlp_size), self.spec.mlp_bias)

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(batch)

    def forward(self, batch: Batch) -> Tensor:
        x, angles = self.embed(batch), self.rotary(batch)
        for layer in self.layers:
            x = self.ops.add(x, layer.attention(layer.attention_norm(x), batch, angles), self.residual_scale)
            if layer is not self.layers[-1]:
                x = self._feed_forward(layer, x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        # No state depends on the last feed-forward, so most rows of a prompt never need it.
        return self.head(self.norm(self._feed_forward(self.layers[-1], hidden)))

    def _feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return self.ops.add(x, layer.feed_forward(layer.feed_forward_norm(x)), self.residual_scale)
