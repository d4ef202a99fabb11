"""Implements Kimi K3 and K3.1."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from daybreak_core.architectures.families import kimi_k3
from daybreak_engine.layers.basic import Linear, RmsNorm
from daybreak_engine.layers.feed_forward import PlainMlp
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.layers.vision import (
    PatchEmbedding,
    VisionBlock,
    VisionRotaryEmbedding,
    learned_positions,
)
from daybreak_engine.models.kimi_linear import KimiLinearModel


def _block(scope: WeightScope, spec: kimi_k3.MoonVit) -> VisionBlock:
    hidden, width = spec.hidden_size, spec.heads * spec.head_size
    qkv = Linear(scope / "wqkv", hidden, 3 * width)
    mlp = PlainMlp(scope / "mlp", ("fc0", "fc1"), (hidden, spec.mlp_size, hidden), "gelu_tanh")
    return VisionBlock(
        ops=scope.ops,
        head_size=spec.head_size,
        attention_norm=RmsNorm(scope / "norm0", hidden, spec.norm_eps, qkv.weight),
        qkv=qkv,
        rope_interleaved=True,
        output=Linear(scope / "wo", width, hidden),
        mlp_norm=RmsNorm(scope / "norm1", hidden, spec.norm_eps, mlp.consumer_weight),
        mlp=mlp,
    )


class MoonVitEncoder:
    """Implements MoonViT, Kimi's vision encoder, which turns images into embeddings for the decoder.

    Calling it on a list of [3, height, width] tensors returns a generator, which yields None after each layer
    so that the caller can stop early, and finally yields the embeddings.
    """

    def __init__(self, root: WeightScope, spec: kimi_k3.MoonVit, text_size: int) -> None:
        scope, projector = root / "vision_tower", root / "mm_projector"
        self.merge, hidden = spec.merge_size, spec.hidden_size
        self.patches = PatchEmbedding(
            scope / "patch_embed.proj", spec.patch_size, hidden, self.merge, bias=False
        )
        self.positions = scope.array("patch_embed.pos_emb.weight", *spec.position_grid, hidden)
        self.rotary = VisionRotaryEmbedding(scope, spec.head_size, 10000.0, self.merge, alternate=True)
        self.blocks = [_block(scope / "encoder.blocks" / number, spec) for number in range(spec.layers)]
        self.norm = RmsNorm(scope / "encoder.final_layernorm", hidden, spec.norm_eps)
        self.merged_size = merged = hidden * self.merge**2
        self.projector = PlainMlp(projector / "proj", ("0", "2"), (merged, merged, text_size), "gelu")
        self.output_norm = RmsNorm(projector / "post_norm", text_size, spec.projector_norm_eps)

    def __call__(self, images: Sequence[Tensor]) -> Iterator[Tensor | None]:
        x, shapes = self.patches(images)
        residual = [x, learned_positions(self.positions.value, shapes, self.merge, align_corners=False)]
        cos_sin = self.rotary(shapes)
        for block in self.blocks:
            residual = block(residual, shapes, cos_sin)
            yield None
        _, x = self.norm.fused_add(residual)
        yield self.output_norm(self.projector(x.view(-1, self.merged_size)))


class KimiK3Model(KimiLinearModel):
    """Extends Kimi Linear with a MoonViT vision encoder."""

    def __init__(self, root: WeightScope, spec: kimi_k3.KimiK3) -> None:
        super().__init__(root / "language_model", spec)
        self.vision_encoder = MoonVitEncoder(root.for_vision(), spec.vision, spec.hidden_size)
