"""Decoders of latent and linear attention. With plain residuals, this is DeepSeek-V3 and V3.2."""

from torch import Tensor

from engine.batch import Batch
from engine.layers.attention import Rotary
from engine.layers.basic import Embedding, Head, RmsNorm
from engine.layers.context import Context, Residual
from engine.layers.feed_forward import FeedForward, GatedMlp, MixtureOfExperts
from engine.layers.kda import DeltaAttention
from engine.layers.mla import LatentAttention
from engine.models.base import LanguageModel
from engine.parameters import Scope
from families import hybrid
from families.layers import Kda, Mlp, Moe


class Layer:
    """Two sublayers, each behind its norm. The model decides how their results are added up."""

    def __init__(self, scope: Scope, spec: hybrid.Hybrid, number: int, mlp: FeedForward) -> None:
        hidden, mixer, place = spec.hidden_size, spec.blocks[number].mixer, scope / "self_attn"
        self.scope = scope
        self.attention = (
            DeltaAttention(place, hidden, mixer, number)
            if isinstance(mixer, Kda)
            else LatentAttention(place, hidden, mixer, number)
        )
        self.attention_norm = RmsNorm(scope / "input_layernorm", hidden, spec.norm_eps, self.attention.reader)
        self.mlp = mlp
        self.mlp_norm = RmsNorm(scope / "post_attention_layernorm", hidden, spec.norm_eps, mlp.reader)

    def attend(self, x: Tensor, context: Context) -> Tensor:
        return self.attention(self.attention_norm(x), context)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(x))


class Hybrid(LanguageModel):
    layers: list[Layer]

    def __init__(self, root: Scope, spec: hybrid.Hybrid, prefix: str = "model") -> None:
        self.ops, self.hidden, self.depth = root.ops, spec.hidden_size, len(spec.blocks)
        scope = root / prefix
        self.embedding = Embedding(scope / "embed_tokens", spec.vocab_size, self.hidden)
        self.rotary = Rotary(scope, spec.rope) if spec.rope else None
        self.layers = []
        for number, block in enumerate(spec.blocks):
            place, kind = scope.layer(number), block.feed_forward
            mlp = (
                GatedMlp(place / "mlp", self.hidden, kind)
                if isinstance(kind, Mlp)
                else self.experts(place, kind)
            )
            self.layers.append(Layer(place, spec, number, mlp))
        self.norm = RmsNorm(scope / "norm", self.hidden, spec.norm_eps)
        head = scope / "embed_tokens" if spec.tied_embeddings else root / "lm_head"
        self.head = Head(head, self.hidden, spec.vocab_size)
        # The layer after the last predicts further tokens, for speculation.
        self.unused_tensors += rf"|.*model\.layers\.{len(spec.blocks)}\..*"

    def experts(self, layer: Scope, spec: Moe) -> FeedForward:
        return MixtureOfExperts(layer / "mlp", self.hidden, spec)

    def embed(self, batch: Batch) -> Residual:
        return [self.embedding(batch)]

    def layer(self, number: int, residual: Residual, context: Context) -> Residual:
        layer = self.layers[number]
        x, normed = layer.attention_norm.of_sum(residual)
        x, normed = layer.mlp_norm.of_sum([x, layer.attention(normed, context)])
        return [x, layer.mlp(normed)]

    def finish(self, residual: Residual) -> Tensor:
        return self.ops.add(residual[0], residual[1])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))
