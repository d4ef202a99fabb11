"""Kimi K3 and K3.1."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.layers.basic import Linear, RmsNorm
from engine.layers.patches import GridRotary, attend_within, cut_patches, in_merge_order
from engine.models.kimi_linear import KimiLinear
from engine.parameters import Scope
from families import kimi_k3
from quant.schemes import Precision


class Block:
    def __init__(self, scope: Scope, spec: kimi_k3.MoonVit) -> None:
        hidden, width = spec.hidden_size, spec.heads * spec.head_size
        self.ops, self.head_size = scope.ops, spec.head_size
        self.attention_norm = RmsNorm(scope / "norm0", hidden, spec.norm_eps)
        self.qkv = Linear(scope / "wqkv", hidden, 3 * width)
        self.output = Linear(scope / "wo", width, hidden)
        self.up = Linear(scope / "mlp.fc0", hidden, spec.mlp_size)
        self.mlp_norm = RmsNorm(scope / "norm1", hidden, spec.norm_eps, self.up.weight)
        self.down = Linear(scope / "mlp.fc1", spec.mlp_size, hidden)

    def __call__(self, x: Tensor, angles: Tensor, lengths: Sequence[int]) -> Tensor:
        ops, size = self.ops, self.head_size
        q, k, v = self.qkv(self.attention_norm(x)).chunk(3, dim=1)
        for part in (q, k):
            ops.rotate(part.unflatten(1, (-1, size)), angles, neighbours=True)
        x, normed = self.mlp_norm.of_sum([x, self.output(attend_within(ops, q, k, v, size, lengths))])
        return ops.add(x, self.down(ops.activate(self.up(normed), "gelu_tanh")))


class Tower:
    def __init__(self, root: Scope, spec: kimi_k3.MoonVit, text_size: int) -> None:
        scope, projector = root / "vision_tower", root / "mm_projector"
        self.ops, self.patch, self.merge, hidden = (
            root.ops,
            spec.patch_size,
            spec.merge_size,
            spec.hidden_size,
        )
        patches = (scope / "patch_embed.proj").at(Precision.FLOAT)
        self.patch_embedding = Linear(patches, (3, self.patch, self.patch), hidden)
        self.positions = scope.array("patch_embed.pos_emb.weight", *spec.position_grid, hidden)
        self.rotary = GridRotary(scope, spec.head_size, 10000.0, self.merge)
        self.blocks = [Block(scope / "encoder.blocks" / number, spec) for number in range(spec.layers)]
        self.norm = RmsNorm(scope / "encoder.final_layernorm", hidden, spec.norm_eps)
        self.merged_size = hidden * self.merge**2
        self.up = Linear(projector / "proj.0", self.merged_size, self.merged_size)
        self.down = Linear(projector / "proj.2", self.merged_size, text_size)
        self.output_norm = RmsNorm(projector / "post_norm", text_size, spec.projector_norm_eps)

    def __call__(self, pictures: Sequence[Tensor]) -> Iterator[Tensor | None]:
        grids = [cut_patches(pixels, self.patch) for pixels in pictures]
        shapes, lengths = [grid.shape[:2] for grid in grids], [grid.shape[:2].numel() for grid in grids]
        x = self.patch_embedding(torch.cat([in_merge_order(grid, self.merge).flatten(1) for grid in grids]))
        x = self.ops.add(x, torch.cat([self._positions(*shape) for shape in shapes]))
        # The column's and the row's angles alternate.
        angles = torch.cat([torch.stack(self.rotary(*shape)[::-1], dim=-1).flatten(1) for shape in shapes])
        for block in self.blocks:
            x = block(x, angles, lengths)
            yield None
        merged = self.norm(x).view(-1, self.merged_size)
        yield self.output_norm(self.down(self.ops.activate(self.up(merged), "gelu")))

    def _positions(self, rows: int, columns: int) -> Tensor:
        grid = _stretch(_stretch(self.positions.value, rows).transpose(0, 1), columns).transpose(0, 1)
        return in_merge_order(grid, self.merge)


def _stretch(table: Tensor, length: int) -> Tensor:
    """Linear interpolation along the first of three dimensions, between the centres of its cells."""
    last = len(table) - 1
    places = ((torch.arange(length, device=table.device) + 0.5) * (len(table) / length) - 0.5).clamp(0, last)
    below, share = places.long(), places.frac()[:, None, None]
    return table[below] * (1 - share) + table[(below + 1).clamp_max(last)] * share


class KimiK3(KimiLinear):
    def __init__(self, root: Scope, spec: kimi_k3.KimiK3) -> None:
        super().__init__(root / "language_model", spec)
        self.tower = Tower(root.for_vision(), spec.tower, spec.hidden_size)
