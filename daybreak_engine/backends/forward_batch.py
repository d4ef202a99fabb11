"""Defines the inputs of one forward pass: tokens, positions, page tables and the cache tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Size, Tensor

from daybreak_core.architectures.state import SCALES


@dataclass(frozen=True)
class Int8Pages:
    """Holds an int8-quantized paged KV cache tensor, with one scale for each token and head.

    The dequantized values are `codes * scales`.
    """

    codes: Tensor  # int8 [pages, heads, tokens, width]
    scales: Tensor  # float32 [pages, heads, tokens, 1]

    @property
    def shape(self) -> Size:
        return self.codes.shape


Pages = Tensor | Int8Pages


@dataclass(frozen=True)
class ImageRows:
    """Holds a batch's image embeddings, and the indices of the placeholder tokens that they replace."""

    rows: Tensor  # int64 [n]
    embeddings: Tensor  # [n, hidden size]


@dataclass(frozen=True)
class Extents:
    """Holds a CPU copy of each sequence's query offset and total length, to be read without a device sync."""

    row_starts: NDArray[np.int32]  # [sequences + 1], each sequence's first row, and last the number of rows
    lengths: NDArray[np.int32]  # [sequences], including this step's tokens


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    """Holds the token ids and attention metadata of one forward pass.

    The batch has one row per token, and the sequences' tokens are concatenated. The index tensors are int32.
    Model code must not read their values in Python, and must only pass the tensors to operators, because a
    captured graph is replayed after the same tensors have been refilled.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], consecutive within a sequence
    row_starts: Tensor  # [sequences + 1], each sequence's first row, and last the number of rows
    page_table: Tensor  # [sequences, max pages]
    slots: Tensor  # [sequences], each sequence's slot in the recurrent state tensors
    # The cache tensors, by their names in the `StateLayout`: [pages, heads, tokens, width] or [slots, ...].
    state: Mapping[str, Tensor]
    images: ImageRows | None = None
    extents: Extents | None = None  # A CPU copy of the sequences' bounds, refilled for every step.
    mrope_positions: Tensor | None = None  # [rows, axes], the M-RoPE positions of a model that uses them
    # With decode context parallelism, [sequences, max pages * ranks]: each page once for every rank of the
    # group, with the spare page in the other ranks' places. It directs this rank's KV writes.
    write_page_table: Tensor | None = None
    # Returns a number that changes whenever the tensors are refilled. The default suits a batch used once.
    step_number: Callable[[], int] = lambda: 0

    def pages(self, name: str) -> Pages:
        """Return the paged cache tensor called `name`, together with its scales if it is int8."""
        scales = self.state.get(name + SCALES)
        return self.state[name] if scales is None else Int8Pages(self.state[name], scales)
