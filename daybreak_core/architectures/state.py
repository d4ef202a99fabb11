"""Declares what a model caches for a sequence: paged KV cache and fixed-size recurrent state.

Paging, KV transfer and capacity planning work from these declarations alone.
"""

from dataclasses import dataclass, replace
from typing import Literal

SCALES = ".scales"  # Appended to an int8 state's name to give the name of its scales.


@dataclass(frozen=True)
class PagedState:
    """Declares one tensor of a layer's paged KV cache, with `heads` x `width` values per token."""

    name: str
    heads: int
    width: int
    # Whether this tensor holds attention keys. A backend may store keys transposed, with each channel's
    # tokens contiguous.
    is_key: bool = False
    # The number of consecutive tokens that share one cache entry. It must divide 32 and `width`.
    pool: int = 1
    dtype: Literal["int8", "float32"] | None = None  # None means the model's KV cache dtype.
    stays_float: bool = False  # Keep it in float even with --kv-cache-dtype int8.
    is_selected: bool = False  # Whether attention is sparse, and reads only an indexer's top-k positions.


@dataclass(frozen=True)
class SlotState:
    """Declares the name and shape of one float32 tensor of a layer's recurrent (Mamba-style) state.

    Each sequence has one copy, which starts at zero and does not grow with the sequence's length.
    """

    name: str
    shape: tuple[int, ...]


State = PagedState | SlotState


@dataclass(frozen=True)
class StateLayout:
    """Lists the KV cache tensors (`paged`) and the recurrent state tensors (`slots`) of all layers.

    Serialized KV blocks and checkpoints of recurrent state store the tensors in this order.
    """

    paged: tuple[PagedState, ...]
    slots: tuple[SlotState, ...] = ()

    def in_int8(self) -> "StateLayout":
        """Return this layout as it is under --kv-cache-dtype int8.

        Each KV cache tensor that is not marked `stays_float` becomes an int8 tensor, followed by a tensor
        with one float32 scale per token and head.
        """
        paged: list[PagedState] = []
        for state in self.paged:
            scales = PagedState(state.name + SCALES, state.heads, 1, dtype="float32")
            paged += [state] if state.stays_float else [replace(state, dtype="int8"), scales]
        return replace(self, paged=tuple(paged))
