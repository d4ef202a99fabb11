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
    # Whether queries are scored against it, in which case a backend may store its tokens contiguously per
    # channel.
    is_key: bool = False
    # One entry stands for an aligned run of this many tokens. It must divide 32 and `width`.
    pool: int = 1
    dtype: Literal["int8", "float32"] | None = None  # None means the model's KV cache dtype.
    stays_float: bool = False  # Keep it in float even with --kv-cache-dtype int8.
    is_selected: bool = False  # Whether attention is sparse, and reads only an indexer's top-k positions.


@dataclass(frozen=True)
class SlotState:
    """Declares one float32 tensor of recurrent state, whose size does not depend on the sequence's length.

    Each sequence keeps it in a state slot, and it starts at zero.
    """

    name: str
    shape: tuple[int, ...]


State = PagedState | SlotState


@dataclass(frozen=True)
class StateLayout:
    """Lists every layer's cached state, in the order in which KV blocks and state checkpoints store it."""

    paged: tuple[PagedState, ...]
    slots: tuple[SlotState, ...] = ()

    def in_int8(self) -> "StateLayout":
        """Return the layout of an int8 KV cache.

        Each paged state that may be quantized becomes int8 codes, followed by one float32 scale per token and
        head.
        """
        paged: list[PagedState] = []
        for state in self.paged:
            scales = PagedState(state.name + SCALES, state.heads, 1, dtype="float32")
            paged += [state] if state.stays_float else [replace(state, dtype="int8"), scales]
        return replace(self, paged=tuple(paged))
