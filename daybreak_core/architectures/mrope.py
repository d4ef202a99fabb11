"""Computes multimodal rotary positions (M-RoPE), in which image tokens are placed by row and column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

AXES = 3  # Time, row and column.


class ImageGrid(NamedTuple):
    """Holds where an image starts in a sequence, and its size in patches."""

    first: int  # The position of the image's first placeholder token.
    grid: Sequence[int]  # The rows and columns of patches, from `ImageProcessor.grid`.


@dataclass(frozen=True)
class MRope:
    """Computes each token's M-RoPE position on the time, row and column axes.

    A text token advances all three axes by one. The tokens of an image share one time position, and are
    offset by their row and column. The text after an image resumes at the image's first position plus
    max(rows, columns), so from there on positions are smaller than token indices.

    No state is kept. A token's position depends only on the offsets and grid sizes of the earlier images. KV
    block hashes cover both, so any worker can resume a sequence at any token.
    """

    merge_size: int  # A square of `merge_size` x `merge_size` patches is one token.

    def __call__(self, start: int, end: int, images: Sequence[ImageGrid]) -> NDArray[np.int32]:
        """Return the positions of the tokens from `start` to `end`, as [end - start, AXES].

        `images` must list all of the sequence's images, in order.
        """
        positions = np.empty((end - start, AXES), np.int32)
        positions[:] = np.arange(start, end)[:, None]
        total_saved = 0
        for first, grid in images:
            rows, columns = (side // self.merge_size for side in grid)
            stop, corner = first + rows * columns, first - total_saved
            if start < stop and first < end:
                inside = np.arange(max(start, first), min(end, stop))
                row, column = np.divmod(inside - first, columns)
                positions[inside - start] = corner + np.stack([0 * row, row, column], axis=1)
            saved = rows * columns - max(rows, columns)
            positions[max(0, stop - start) :] -= saved
            total_saved += saved
        return positions
