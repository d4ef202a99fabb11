"""Implements Qwen3.5, dense and MoE."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from daybreak_core.architectures.families import qwen3_5
from daybreak_core.architectures.layers import Moe
from daybreak_engine.layers.basic import LayerNorm, Linear
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts, PlainMlp
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.layers.vision import (
    PatchEmbedding,
    VisionBlock,
    VisionRotaryEmbedding,
    learned_positions,
)
from daybreak_engine.models.decoder import DecoderModel

MLP_NAMES = ("linear_fc1", "linear_fc2")


def _block(scope: WeightScope, spec: qwen3_5.QwenVit) -> VisionBlock:
    hidden = spec.hidden_size
    qkv = Linear(scope / "attn.qkv", hidden, 3 * hidden, bias=True)
    mlp = PlainMlp(scope / "mlp", MLP_NAMES, (hidden, spec.mlp_size, hidden), "gelu_tanh", bias=True)
    return VisionBlock(
        ops=scope.ops,
        head_size=spec.head_size,
        attention_norm=LayerNorm(scope / "norm1", hidden, spec.norm_eps, qkv.weight),
        qkv=qkv,
        output=Linear(scope / "attn.proj", hidden, hidden, bias=True),
        mlp_norm=LayerNorm(scope / "norm2", hidden, spec.norm_eps, mlp.consumer_weight),
        mlp=mlp,
    )


class QwenVisionEncoder:
    """Implements Qwen3.5's vision encoder, which turns images into embeddings for the decoder.

    Calling it on a list of [3, height, width] tensors returns a generator, which yields None after each layer
    so that the caller can stop early, and finally yields the embeddings.
    """

    def __init__(self, scope: WeightScope, spec: qwen3_5.QwenVit, text_size: int) -> None:
        self.spec, hidden, merge = spec, spec.hidden_size, spec.merge_size
        self.patches = PatchEmbedding(scope / "patch_embed.proj", spec.patch_size, hidden, merge, spec.frames)
        self.positions = scope.array("pos_embed.weight", spec.position_side**2, hidden)
        self.rotary = VisionRotaryEmbedding(scope, spec.head_size, spec.rope_theta, merge)
        self.blocks = [_block(scope / "blocks" / number, spec) for number in range(spec.layers)]
        self.norm = LayerNorm(scope / "merger.norm", hidden, spec.norm_eps)
        self.merged_size = merged = hidden * merge**2
        self.merger = PlainMlp(scope / "merger", MLP_NAMES, (merged, merged, text_size), "gelu", bias=True)

    def __call__(self, images: Sequence[Tensor]) -> Iterator[Tensor | None]:
        x, shapes = self.patches(images)
        table = self.positions.value.unflatten(0, (self.spec.position_side, -1))
        residual = [x, learned_positions(table, shapes, self.spec.merge_size, align_corners=True)]
        cos_sin = self.rotary(shapes)
        for block in self.blocks:
            residual = block(residual, shapes, cos_sin)
            yield None
        _, x = self.norm.fused_add(residual)
        yield self.merger(x.view(-1, self.merged_size))


class Qwen35Model(DecoderModel):
    """Implements Qwen3.5: the standard decoder, with a vision encoder if the config has one.

    It also reads the shared expert from the tensor names that Qwen's checkpoints use.
    """

    def __init__(self, root: WeightScope, spec: qwen3_5.Qwen35) -> None:
        super().__init__(root, spec, spec.prefix)
        self.unused_tensors += r"|mtp\..*"
        if spec.vision:
            self.vision_encoder = QwenVisionEncoder(
                (root / "model.visual").for_vision(), spec.vision, spec.hidden_size
            )
        else:
            self.unused_tensors += r"|model\.visual\..*"

    def build_moe(self, scope: WeightScope, moe: Moe) -> FeedForward:
        return MixtureOfExperts(scope / "mlp", self.spec.hidden_size, moe, shared="shared_expert")
