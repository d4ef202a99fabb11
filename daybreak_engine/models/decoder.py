"""Decoders whose layers differ in kind. With plain residuals, this is DeepSeek-V3 and V3.2."""

from functools import partial

from torch import Tensor

from daybreak_core.architectures.families import hybrid
from daybreak_core.architectures.layers import GatedDelta, GroupedAttention, Kda, Mixer, Mla, Mlp, Moe
from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.layers.attention import Attention, Rotary
from daybreak_engine.layers.basic import Embedding, Head, RmsNorm
from daybreak_engine.layers.context import Context, Residual
from daybreak_engine.layers.feed_forward import FeedForward, GatedMlp, MixtureOfExperts
from daybreak_engine.layers.gated_delta import GatedDeltaNet
from daybreak_engine.layers.kda import DeltaAttention
from daybreak_engine.layers.mla import LatentAttention
from daybreak_engine.models.base import LanguageModel
from daybreak_engine.weights.parameters import Scope


def _attention(
    scope: Scope, hidden: int, spec: Mixer, number: int
) -> Attention | DeltaAttention | GatedDeltaNet | LatentAttention:
    match spec:
        case GroupedAttention():
            return Attention(scope / "self_attn", hidden, spec, number)
        case GatedDelta():
            return GatedDeltaNet(scope / "linear_attn", hidden, spec, number)
        case Kda():
            return DeltaAttention(scope / "self_attn", hidden, spec, number)
        case Mla():
            return LatentAttention(scope / "self_attn", hidden, spec, number)


class Layer:
    """Two sublayers, each behind its norm. The model decides how their results are added up."""

    def __init__(self, scope: Scope, spec: hybrid.Hybrid, number: int, mlp: FeedForward) -> None:
        norm = partial(RmsNorm, size=spec.hidden_size, eps=spec.norm_eps, offset=spec.norm_offset)
        self.scope = scope
        self.attention = _attention(scope, spec.hidden_size, spec.blocks[number].mixer, number)
        self.attention_norm = norm(scope / "input_layernorm", reader=self.attention.reader)
        self.mlp = mlp
        self.mlp_norm = norm(scope / "post_attention_layernorm", reader=mlp.reader)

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
        self.norm = RmsNorm(scope / "norm", self.hidden, spec.norm_eps, offset=spec.norm_offset)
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
