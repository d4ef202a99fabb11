"""What a forward pass knows about its step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Size, Tensor

from daybreak_core.architectures.state import SCALES


@dataclass(frozen=True)
class Int8Pages:
    """A value is its code times the scale of its token and head."""

    codes: Tensor  # int8 [pages, heads, tokens, width]
    scales: Tensor  # float32 [pages, heads, tokens, 1]

    @property
    def shape(self) -> Size:
        return self.codes.shape


Pages = Tensor | Int8Pages


@dataclass(frozen=True)
class ImageRows:
    rows: Tensor  # int64 [n]
    embeddings: Tensor  # [n, hidden size]


@dataclass(frozen=True)
class Extents:
    """The host's copy of where each sequence lies, for operators that would wait for the device's."""

    row_starts: NDArray[np.int32]  # [sequences + 1]
    lengths: NDArray[np.int32]  # [sequences], this step's tokens included


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of all sequences, end to end. The index tensors are int32.

    A recorded step runs again on new contents of the same tensors, so only operators may read them.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], consecutive within a sequence
    row_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences, most pages]
    slots: Tensor  # [sequences]
    # By the names of the state declaration: [pages, heads, tokens, width] or [slots, ...].
    state: Mapping[str, Tensor]
    images: ImageRows | None = None
    extents: Extents | None = None  # Like the tensors, they show the latest step.
    places: Tensor | None = None  # [rows, axes]: the rotary positions, if images set them apart.
    step_number: Callable[[], int] = lambda: 0  # It changes whenever the tensors are filled again.

    def pages(self, name: str) -> Pages:
        """A state that may be in int8."""
        scales = self.state.get(name + SCALES)
        return self.state[name] if scales is None else Int8Pages(self.state[name], scales)
