"""Implements Idefics3 and SmolVLM."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from daybreak_core.architectures.families import idefics3
from daybreak_engine.layers.basic import LayerNorm, Linear, MergedLinear
from daybreak_engine.layers.feed_forward import PlainMlp
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.layers.vision import PatchEmbedding, VisionBlock, in_merge_order
from daybreak_engine.models.decoder import DecoderModel


def _block(scope: WeightScope, spec: idefics3.Siglip) -> VisionBlock:
    hidden = spec.hidden_size
    qkv = MergedLinear(scope / "self_attn", hidden, {f"{part}_proj": hidden for part in "qkv"}, bias=True)
    mlp = PlainMlp(scope / "mlp", ("fc1", "fc2"), (hidden, spec.mlp_size, hidden), "gelu_tanh", bias=True)
    return VisionBlock(
        ops=scope.ops,
        head_size=spec.head_size,
        attention_norm=LayerNorm(scope / "layer_norm1", hidden, spec.norm_eps, qkv.weight),
        qkv=qkv.forward_merged,
        output=Linear(scope / "self_attn.out_proj", hidden, hidden, bias=True),
        mlp_norm=LayerNorm(scope / "layer_norm2", hidden, spec.norm_eps, mlp.consumer_weight),
        mlp=mlp,
    )


class SiglipEncoder:
    """Encodes image tiles into embeddings, with SigLIP, a pixel shuffle and a linear connector.

    Calling it on a list of [3, height, width] tensors returns a generator, which yields None after each layer
    so that the caller can stop early, and finally yields the embeddings.
    """

    def __init__(self, model: WeightScope, spec: idefics3.Idefics3) -> None:
        scope, vision_spec, self.merge = model / "vision_model", spec.vision, spec.merge_size
        self.side, hidden = vision_spec.tile_size // vision_spec.patch_size, vision_spec.hidden_size
        self.patches = PatchEmbedding(scope / "embeddings.patch_embedding", vision_spec.patch_size, hidden)
        self.positions = scope.array("embeddings.position_embedding.weight", self.side**2, hidden)
        self.blocks = [
            _block(scope / "encoder.layers" / number, vision_spec) for number in range(vision_spec.layers)
        ]
        self.norm = LayerNorm(scope / "post_layernorm", hidden, vision_spec.norm_eps)
        self.connector = Linear(
            model / "connector.modality_projection.proj", hidden * self.merge**2, spec.hidden_size
        )

    def __call__(self, tiles: Sequence[Tensor]) -> Iterator[Tensor | None]:
        edge = self.side * self.patches.patch
        x, shapes = self.patches([tile[:, :edge, :edge] for tile in tiles])
        residual = [x, self.positions.value.repeat(len(tiles), 1)]
        for block in self.blocks:
            residual = block(residual, shapes)
            yield None
        _, x = self.norm.fused_add(residual)
        squares = in_merge_order(x.unflatten(0, (-1, self.side)), self.merge)
        yield self.connector(squares.reshape(len(x) // self.merge**2, -1))


class Idefics3Model(DecoderModel):
    """Extends the decoder with a SigLIP vision encoder."""

    def __init__(self, root: WeightScope, spec: idefics3.Idefics3) -> None:
        super().__init__(root, spec, prefix="model.text_model")
        self.vision_encoder = SiglipEncoder((root / "model").for_vision(), spec)
