"""Implements the parts that vision encoders share.

In a vision encoder's activations, each row is one image patch. The images of a batch are concatenated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from daybreak_core.architectures.rope import plain_frequencies
from daybreak_engine.backends.reference import Backend
from daybreak_engine.layers.basic import LayerNorm, Linear, RmsNorm
from daybreak_engine.layers.context import Residual
from daybreak_engine.layers.parameters import WeightScope
from quant.schemes import Precision


@dataclass(kw_only=True)
class VisionBlock:
    """Implements one pre-norm transformer layer of a vision encoder. Attention stays within each image."""

    ops: Backend
    head_size: int
    attention_norm: RmsNorm | LayerNorm
    qkv: Callable[[Tensor], Tensor]  # Returns the queries, keys and values side by side.
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # The per-head norms of the queries and of the keys.
    rope_interleaved: bool = False
    output: Linear
    mlp_norm: RmsNorm | LayerNorm
    mlp: Callable[[Tensor], Tensor]

    def __call__(self, residual: Residual, shapes: Sequence[Size], cos_sin: Tensor | None = None) -> Residual:
        """Run the layer, and return the residual and the MLP's output for the next norm to add.

        `shapes` gives the number of rows and columns of patches in each image.
        """
        ops, size, by_head = self.ops, self.head_size, (-1, self.head_size)
        x, normed = self.attention_norm.fused_add(residual)
        q, k, v = self.qkv(normed).chunk(3, dim=1)
        if self.head_norms:
            q, k = (
                norm(part.unflatten(1, by_head)) for norm, part in zip(self.head_norms, (q, k), strict=True)
            )
        if cos_sin is not None:
            for part in (q, k):
                ops.apply_rotary_emb(part.unflatten(1, by_head), cos_sin, self.rope_interleaved)
        lengths = [shape.numel() for shape in shapes]
        images = zip(*(part.split_with_sizes(lengths) for part in (q, k, v)), strict=True)
        attended = [ops.full_attention(q, k, v, size, size**-0.5) for q, k, v in images]
        x, normed = self.mlp_norm.fused_add(
            [x, self.output(attended[0] if len(attended) == 1 else torch.cat(attended))]
        )
        return [x, self.mlp(normed)]


class PatchEmbedding:
    """Cuts images into square patches and projects each patch to the hidden size.

    With `frames` above 0, the weights are for a video patch of that many frames, and a still image is
    repeated to fill them. `merge` only orders the patches, so that each `merge` x `merge` square is
    contiguous.
    """

    def __init__(
        self, scope: WeightScope, patch: int, hidden: int, merge: int = 1, frames: int = 0, bias: bool = True
    ) -> None:
        self.patch, self.merge, self.frames = patch, merge, frames or 1
        inputs = (3, frames, patch, patch) if frames else (3, patch, patch)
        self.linear = Linear(scope.with_precision(Precision.FLOAT), inputs, hidden, bias)

    def __call__(self, images: Sequence[Tensor]) -> tuple[Tensor, list[Size]]:
        """Return the embeddings of all images' patches, and each image's number of patch rows and columns.

        Each image is [3, height, width]. Its patches are listed in the order of `in_merge_order`.
        """
        size = self.patch
        grids = [x.reshape(3, x.shape[1] // size, size, -1, size).permute(1, 3, 0, 2, 4) for x in images]
        patches = torch.cat([in_merge_order(grid, self.merge) for grid in grids])
        repeated = patches[:, :, None].expand(-1, -1, self.frames, -1, -1)
        return self.linear(repeated.flatten(1)), [grid.shape[:2] for grid in grids]


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """Flatten [rows, columns, ...] to [patches, ...], keeping each `merge` x `merge` square contiguous.

    The patches of one such square are later merged into one token.
    """
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, -1).transpose(1, 2).reshape(-1, *rest)


def learned_positions(table: Tensor, shapes: Sequence[Size], merge: int, *, align_corners: bool) -> Tensor:
    """Return each patch's position embedding, by resizing a learned table bilinearly to each image.

    `table` is [rows, columns, width], and `shapes` has each image's number of patch rows and columns. The
    result keeps each `merge` x `merge` square of patches contiguous. `align_corners` has the same meaning as
    in `torch.nn.functional.interpolate`.
    """

    def stretch(table: Tensor, length: int) -> Tensor:
        last, steps = len(table) - 1, torch.arange(length, device=table.device)
        if align_corners:
            coordinates = steps * last / max(1, length - 1)
        else:
            coordinates = ((steps + 0.5) * (len(table) / length) - 0.5).clamp(0, last)
        below, fraction = coordinates.long(), coordinates.frac()[:, None, None]
        return (table[below] * (1 - fraction) + table[(below + 1).clamp_max(last)] * fraction).transpose(0, 1)

    grids = (stretch(stretch(table, rows), columns) for rows, columns in shapes)
    return torch.cat([in_merge_order(grid, merge) for grid in grids])


class VisionRotaryEmbedding:
    """Computes the cosines and sines of 2D rotary embeddings for the patches of images.

    The first half of a head's channel pairs rotates by the patch's row, and the second half by its column.
    With `alternate`, the pairs alternate between column and row, starting with the column.
    """

    def __init__(
        self, scope: WeightScope, head_size: int, theta: float, merge: int, alternate: bool = False
    ) -> None:
        self.ops, self.merge, self.alternate = scope.ops, merge, alternate
        self.frequencies = torch.tensor(plain_frequencies(theta, head_size // 2), device=scope.ops.device)

    def __call__(self, shapes: Sequence[Size]) -> Tensor:
        return torch.cat([self._cos_sin(*shape) for shape in shapes])

    def _cos_sin(self, rows: int, columns: int) -> Tensor:
        counting = torch.arange(max(rows, columns), dtype=torch.int32, device=self.ops.device)
        table = self.ops.rotary_cos_sin(counting, self.frequencies, 1.0).unflatten(1, (2, -1))
        by_row, by_column = torch.broadcast_tensors(table[:rows, None], table[None, :columns])  # type: ignore[no-untyped-call]
        both = torch.stack([by_column, by_row], -1) if self.alternate else torch.cat([by_row, by_column], -1)
        return in_merge_order(both, self.merge).flatten(1)
