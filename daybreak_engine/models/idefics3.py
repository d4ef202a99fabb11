"""Idefics3 and SmolVLM."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from daybreak_core.architectures.families import idefics3
from daybreak_engine.layers.basic import LayerNorm, Linear, Projections
from daybreak_engine.layers.feed_forward import PlainMlp
from daybreak_engine.layers.vision import PatchEmbedding, TowerBlock, in_merge_order
from daybreak_engine.models.decoder import DecoderModel
from daybreak_engine.weights.parameters import Scope


def _block(scope: Scope, spec: idefics3.Siglip) -> TowerBlock:
    hidden = spec.hidden_size
    qkv = Projections(scope / "self_attn", hidden, {f"{part}_proj": hidden for part in "qkv"}, bias=True)
    mlp = PlainMlp(scope / "mlp", ("fc1", "fc2"), (hidden, spec.mlp_size, hidden), "gelu_tanh", bias=True)
    return TowerBlock(
        ops=scope.ops,
        head_size=spec.head_size,
        attention_norm=LayerNorm(scope / "layer_norm1", hidden, spec.norm_eps, qkv.weight),
        qkv=qkv.joined,
        output=Linear(scope / "self_attn.out_proj", hidden, hidden, bias=True),
        mlp_norm=LayerNorm(scope / "layer_norm2", hidden, spec.norm_eps, mlp.reader),
        mlp=mlp,
    )


class Tower:
    def __init__(self, model: Scope, spec: idefics3.Idefics3) -> None:
        scope, tower, self.merge = model / "vision_model", spec.tower, spec.merge_size
        self.side, hidden = tower.tile_size // tower.patch_size, tower.hidden_size
        self.patches = PatchEmbedding(scope / "embeddings.patch_embedding", tower.patch_size, hidden)
        self.positions = scope.array("embeddings.position_embedding.weight", self.side**2, hidden)
        self.blocks = [_block(scope / "encoder.layers" / number, tower) for number in range(tower.layers)]
        self.norm = LayerNorm(scope / "post_layernorm", hidden, tower.norm_eps)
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
        _, x = self.norm.of_sum(residual)
        squares = in_merge_order(x.unflatten(0, (-1, self.side)), self.merge)
        yield self.connector(squares.reshape(len(x) // self.merge**2, -1))


class Idefics3Model(DecoderModel):
    def __init__(self, root: Scope, spec: idefics3.Idefics3) -> None:
        super().__init__(root, spec, prefix="model.text_model")
        self.tower = Tower((root / "model").for_vision(), spec)
