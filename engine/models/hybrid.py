"""Decoders of latent and linear attention. With plain residuals, this is DeepSeek-V3 and V3.2."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.attention import Rotary
from engine.layers.basic import Embedding, Linear, RmsNorm
from engine.layers.context import Context
from engine.layers.feed_forward import FeedForward, GatedMlp, MixtureOfExperts
from engine.layers.kda import DeltaAttention
from engine.layers.mla import LatentAttention
from engine.models.base import LanguageModel
from engine.parameters import Scope
from families import hybrid
from families.layers import Kda, Mlp, Moe
from quant.schemes import Precision


class Layer:
    """Two sublayers, each behind its norm. The model decides how their results are added up."""

    def __init__(self, scope: Scope, spec: hybrid.Hybrid, number: int, feed_forward: FeedForward) -> None:
        hidden, mixer, place = spec.hidden_size, spec.blocks[number].mixer, scope / "self_attn"
        self.scope = scope
        self._attention_norm = RmsNorm(scope / "input_layernorm", hidden, spec.norm_eps)
        self._attention = (
            DeltaAttention(place, hidden, mixer, number)
            if isinstance(mixer, Kda)
            else LatentAttention(place, hidden, mixer, number)
        )
        self._feed_forward_norm = RmsNorm(scope / "post_attention_layernorm", hidden, spec.norm_eps)
        self._feed_forward = feed_forward

    def attend(self, x: Tensor, context: Context) -> Tensor:
        return self._attention(self._attention_norm(x), context)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._feed_forward(self._feed_forward_norm(x))


class Hybrid(LanguageModel):
    def __init__(self, root: Scope, spec: hybrid.Hybrid, prefix: str = "model") -> None:
        self.ops, self.hidden = root.ops, spec.hidden_size
        scope = root / prefix
        self.embedding = Embedding(scope / "embed_tokens", spec.vocab_size, self.hidden)
        self.rotary = Rotary(scope, spec.rope) if spec.rope else None
        self.layers = []
        for number, block in enumerate(spec.blocks):
            place, kind = scope / "layers" / number, block.feed_forward
            mlp = (
                GatedMlp(place / "mlp", self.hidden, kind)
                if isinstance(kind, Mlp)
                else self.experts(place, kind)
            )
            self.layers.append(Layer(place, spec, number, mlp))
        self.norm = RmsNorm(scope / "norm", self.hidden, spec.norm_eps)
        head = scope / "embed_tokens" if spec.tied_embeddings else root / "lm_head"
        self.head = Linear(head.at(Precision.HIGH), self.hidden, spec.vocab_size)
        # The layer after the last predicts further tokens, for speculation.
        self.unused_tensors += rf"|.*model\.layers\.{len(spec.blocks)}\..*"

    def experts(self, layer: Scope, spec: Moe) -> FeedForward:
        return MixtureOfExperts(layer / "mlp", self.hidden, spec)

    def forward(self, batch: Batch) -> Tensor:
        x, context = self.embedding(batch), Context(batch, self.rotary(batch) if self.rotary else None)
        for layer in self.layers:
            x = self.ops.add(x, layer.attend(x, context))
            x = self.ops.add(x, layer.feed_forward(x))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))
