"""Rotary positions that follow an image's rows and columns, and so fall behind the count of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

AXES = 3  # Time, row and column.


class ImageGrid(NamedTuple):
    first: int  # The position of its first placeholder.
    grid: Sequence[int]  # What its family's image layout gave.


@dataclass(frozen=True)
class GridPlaces:
    """Text advances on all axes together. An image is one moment, and text goes on after its longer side.

    No state is kept: a token's place depends only on the offsets and grids of the images that begin
    before it, and its block's key covers those. So any worker can take a sequence up anywhere.
    """

    merge_size: int  # A square of this many patches a side is one token.

    def __call__(self, start: int, end: int, images: Sequence[ImageGrid]) -> NDArray[np.int32]:
        """[end - start, AXES]. `images` are all of the sequence's, in order."""
        places = np.empty((end - start, AXES), np.int32)
        places[:] = np.arange(start, end)[:, None]
        lag = 0
        for first, grid in images:
            rows, columns = (side // self.merge_size for side in grid)
            stop, corner = first + rows * columns, first - lag
            if start < stop and first < end:
                inside = np.arange(max(start, first), min(end, stop))
                row, column = np.divmod(inside - first, columns)
                places[inside - start] = corner + np.stack([0 * row, row, column], axis=1)
            saved = rows * columns - max(rows, columns)
            places[max(0, stop - start) :] -= saved
            lag += saved
        return places
