"""Implements GLM-5.3-Flash."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from daybreak_core.architectures.families import glm5_next
from daybreak_core.architectures.layers import Mlp
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.layers.basic import LayerNorm, Linear, RmsNorm
from daybreak_engine.layers.context import ForwardContext, Residual
from daybreak_engine.layers.feed_forward import FeedForward, GatedMlp
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.layers.residuals import HyperConnection
from daybreak_engine.layers.vision import PatchEmbedding, VisionBlock, VisionRotaryEmbedding
from daybreak_engine.models.decoder import DecoderLayer, DecoderModel


def _block(scope: WeightScope, spec: glm5_next.GlmVit) -> VisionBlock:
    hidden, size, eps = spec.hidden_size, spec.head_size, spec.norm_eps
    qkv = Linear(scope / "attn.qkv", hidden, 3 * hidden, spec.bias)
    mlp = GatedMlp(scope / "mlp", hidden, Mlp(spec.mlp_size, spec.gating, spec.bias))
    return VisionBlock(
        ops=scope.ops,
        head_size=size,
        attention_norm=RmsNorm(scope / "norm1", hidden, eps, qkv.weight),
        qkv=qkv,
        head_norms=(RmsNorm(scope / "attn.q_norm", size, eps), RmsNorm(scope / "attn.k_norm", size, eps)),
        output=Linear(scope / "attn.proj", hidden, hidden, spec.bias),
        mlp_norm=RmsNorm(scope / "norm2", hidden, eps, mlp.consumer_weight),
        mlp=mlp,
    )


class GlmVisionEncoder:
    """Implements GLM's vision encoder, which turns images into embeddings for the decoder.

    Calling it on a list of [3, height, width] tensors returns a generator, which yields None after each layer
    so that the caller can stop early, and finally yields the embeddings.
    """

    def __init__(self, scope: WeightScope, spec: glm5_next.GlmVit, text_size: int) -> None:
        self.ops, self.spec, hidden, merge = scope.ops, spec, spec.hidden_size, spec.merge_size
        self.patches = PatchEmbedding(scope / "patch_embed.proj", spec.patch_size, hidden, merge, spec.frames)
        self.rotary = VisionRotaryEmbedding(scope, spec.head_size, spec.rope_theta, merge)
        self.blocks = [_block(scope / "blocks" / number, spec) for number in range(spec.layers)]
        self.norm = RmsNorm(scope / "post_layernorm", hidden, spec.norm_eps)
        self.downsample = Linear(scope / "downsample", (hidden, merge, merge), text_size, bias=True)
        self.projection = Linear(scope / "merger.proj", text_size, text_size)
        self.projection_norm = LayerNorm(scope / "merger.post_projection_norm", text_size, 1e-5)
        self.mlp = GatedMlp(scope / "merger", text_size, Mlp(spec.projector_size, spec.gating))

    def __call__(self, images: Sequence[Tensor]) -> Iterator[Tensor | None]:
        x, shapes = self.patches(images)
        residual, cos_sin = [x], self.rotary(shapes)
        for block in self.blocks:
            residual = block(residual, shapes, cos_sin)
            yield None
        _, x = self.norm.fused_add(residual)
        squares = x.view(-1, self.spec.merge_size**2, self.spec.hidden_size).transpose(1, 2).flatten(1)
        yield self.mlp(
            self.ops.activate(self.projection_norm(self.projection(self.downsample(squares))), "gelu")
        )


class HyperConnectionLayer(DecoderLayer):
    """Implements a decoder layer with hyper-connections, which mix several parallel residual streams.

    The residual is one tensor of [tokens, streams * hidden size], with the streams side by side.
    """

    def __init__(self, scope: WeightScope, spec: glm5_next.Glm5Next, index: int, mlp: FeedForward) -> None:
        super().__init__(scope, spec, index, mlp)
        sizes = spec.hidden_size, spec.connections, spec.norm_eps
        self.attention_connection = HyperConnection(scope, "hc_attn", *sizes)
        self.mlp_connection = HyperConnection(scope, "hc_ffn", *sizes)

    def forward_attention(self, residual: Residual, context: ForwardContext) -> Residual:
        (streams,) = residual
        return [self.attention_connection(streams, lambda x: self.attention(self.attention_norm(x), context))]

    def forward_mlp(self, residual: Residual) -> Residual:
        (streams,) = residual
        return [self.mlp_connection(streams, lambda x: self.mlp(self.mlp_norm(x)))]


class Glm5NextModel(DecoderModel):
    """Extends the decoder with several residual streams and a vision encoder.

    Every stream starts as a copy of the embeddings, and the final norm is applied to the streams' mean.
    """

    spec: glm5_next.Glm5Next

    def __init__(self, root: WeightScope, spec: glm5_next.Glm5Next) -> None:
        super().__init__(root, spec, prefix="model.language_model")
        self.num_streams = spec.connections.streams
        self.ones = torch.ones(1, self.num_streams, device=self.ops.device)
        self.mean_weights = self.ones / self.num_streams
        self.vision_encoder = GlmVisionEncoder(
            (root / "model.visual").for_vision(), spec.vision, spec.hidden_size
        )

    def build_layer(self, scope: WeightScope, index: int) -> DecoderLayer:
        return HyperConnectionLayer(scope, self.spec, index, self.build_mlp(scope, index))

    def embed(self, batch: ForwardBatch) -> Residual:
        return [self.ops.weighted_sum([self.embedding(batch)], self.ones.expand(len(batch.tokens), -1))]

    def final_norm(self, residual: Residual) -> Tensor:
        (x,) = residual
        mean = self.ops.weighted_sum(x.chunk(self.num_streams, dim=1), self.mean_weights.expand(len(x), -1))
        return super().final_norm([mean])
