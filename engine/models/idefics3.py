"""Idefics3 and SmolVLM."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.layers.basic import LayerNorm, Linear, Projections
from engine.layers.context import Residual
from engine.layers.patches import attend_within, cut_patches, in_merge_order
from engine.models.llama import Llama
from engine.parameters import Scope
from families import idefics3
from quant.schemes import Precision


class Block:
    def __init__(self, scope: Scope, spec: idefics3.Siglip) -> None:
        hidden = spec.hidden_size
        self.ops, self.head_size = scope.ops, hidden // spec.heads
        self.qkv = Projections(scope / "self_attn", hidden, {f"{p}_proj": hidden for p in "qkv"}, bias=True)
        self.attention_norm = LayerNorm(scope / "layer_norm1", hidden, spec.norm_eps, self.qkv.weight)
        self.output = Linear(scope / "self_attn.out_proj", hidden, hidden, bias=True)
        self.up = Linear(scope / "mlp.fc1", hidden, spec.mlp_size, bias=True)
        self.mlp_norm = LayerNorm(scope / "layer_norm2", hidden, spec.norm_eps, self.up.weight)
        self.down = Linear(scope / "mlp.fc2", spec.mlp_size, hidden, bias=True)

    def __call__(self, residual: Residual, lengths: Sequence[int]) -> Residual:
        ops = self.ops
        x, normed = self.attention_norm.of_sum(residual)
        q, k, v = self.qkv(normed)
        attended = self.output(attend_within(ops, q, k, v, self.head_size, lengths))
        x, normed = self.mlp_norm.of_sum([x, attended])
        return [x, self.down(ops.activate(self.up(normed), "gelu_tanh"))]


class Tower:
    def __init__(self, model: Scope, spec: idefics3.Idefics3) -> None:
        scope, tower = model / "vision_model", spec.tower
        self.ops, self.patch, self.merge = scope.ops, tower.patch_size, spec.merge_size
        self.side, hidden = tower.tile_size // tower.patch_size, tower.hidden_size
        patches = (scope / "embeddings.patch_embedding").at(Precision.FLOAT)
        self.patch_embedding = Linear(patches, (3, self.patch, self.patch), hidden, bias=True)
        self.positions = scope.array("embeddings.position_embedding.weight", self.side**2, hidden)
        self.blocks = [Block(scope / "encoder.layers" / number, tower) for number in range(tower.layers)]
        self.norm = LayerNorm(scope / "post_layernorm", hidden, tower.norm_eps)
        self.connector = Linear(
            model / "connector.modality_projection.proj", hidden * self.merge**2, spec.hidden_size
        )

    def __call__(self, tiles: Sequence[Tensor]) -> Iterator[Tensor | None]:
        side, edge = self.side, self.side * self.patch
        patches = torch.cat([cut_patches(tile[:, :edge, :edge], self.patch) for tile in tiles])
        x = self.patch_embedding(patches.reshape(len(tiles) * side**2, -1))
        residual = [x, self.positions.value.repeat(len(tiles), 1)]
        for block in self.blocks:
            residual = block(residual, [side**2] * len(tiles))
            yield None
        _, x = self.norm.of_sum(residual)
        squares = in_merge_order(x.unflatten(0, (-1, side)), self.merge)
        yield self.connector(squares.reshape(len(x) // self.merge**2, -1))


class Idefics3(Llama):
    def __init__(self, root: Scope, spec: idefics3.Idefics3) -> None:
        super().__init__(root, spec, prefix="model.text_model")
        self.tower = Tower((root / "model").for_vision(), spec)
