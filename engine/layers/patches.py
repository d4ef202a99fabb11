"""What vision towers share. The rows of a pass are the patches of its pictures, one after another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.reference import Backend
from engine.parameters import Scope
from families.rope import plain_frequencies


def attend_within(ops: Backend, q: Tensor, k: Tensor, v: Tensor, size: int, lengths: Sequence[int]) -> Tensor:
    """Each picture's rows see only each other. `size` is a head's."""
    pictures = zip(*(x.split_with_sizes(lengths) for x in (q, k, v)), strict=True)
    results = [ops.full_attention(q, k, v, size, size**-0.5) for q, k, v in pictures]
    return results[0] if len(results) == 1 else torch.cat(results)


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """From [rows, columns, ...] to [patches, ...], with each square that becomes one token together."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, -1).transpose(1, 2).reshape(-1, *rest)


def cut_patches(pixels: Tensor, size: int) -> Tensor:
    """From [3, height, width] to [rows, columns, 3, size, size]."""
    return pixels.reshape(3, pixels.shape[1] // size, size, -1, size).permute(1, 3, 0, 2, 4)


class GridRotary:
    """Half of a head's pairs of channels turn with the patch's row, and half with its column."""

    def __init__(self, scope: Scope, head_size: int, theta: float, merge: int) -> None:
        self.ops, self.merge = scope.ops, merge
        self.frequencies = torch.tensor(plain_frequencies(theta, head_size // 2), device=scope.ops.device)

    def __call__(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """By row and by column, each as [patches, cosine or sine, frequencies]."""
        counting = torch.arange(max(rows, columns), dtype=torch.int32, device=self.ops.device)
        table = self.ops.rotary_angles(counting, self.frequencies, 1.0).unflatten(1, (2, -1))
        by_row, by_column = torch.broadcast_tensors(table[:rows, None], table[None, :columns])  # type: ignore[no-untyped-call]
        return in_merge_order(by_row, self.merge), in_merge_order(by_column, self.merge)
