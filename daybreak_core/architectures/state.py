"""What a model remembers about a sequence. Paging, transfer and planning work from this alone."""

from dataclasses import dataclass, replace
from typing import Literal

SCALES = ".scales"  # Ends the name of the state that holds an int8 one's scales.


@dataclass(frozen=True)
class PagedState:
    """`heads` x `width` values for each token, kept in pages."""

    name: str
    heads: int
    width: int
    # Queries are scored against it, so a backend may want its tokens side by side in memory.
    is_key: bool = False
    # One entry stands for an aligned run of this many tokens. It divides 32 and the width.
    pool: int = 1
    dtype: Literal["int8", "float32"] | None = None  # None is the model's KV type.
    stays_float: bool = False  # Even in an int8 cache.
    is_selected: bool = False  # Attention reads only the positions that an indexer has chosen.


@dataclass(frozen=True)
class SlotState:
    """float32 values for each sequence, whatever its length, kept in a slot. They start at zero."""

    name: str
    shape: tuple[int, ...]


State = PagedState | SlotState


@dataclass(frozen=True)
class StateLayout:
    """Every layer's state, in the order in which stored blocks and snapshots hold it."""

    paged: tuple[PagedState, ...]
    slots: tuple[SlotState, ...] = ()

    def in_int8(self) -> "StateLayout":
        """Each state that may be rounded becomes its codes, then a scale for each token and head."""
        paged: list[PagedState] = []
        for state in self.paged:
            scales = PagedState(state.name + SCALES, state.heads, 1, dtype="float32")
            paged += [state] if state.stays_float else [replace(state, dtype="int8"), scales]
        return replace(self, paged=tuple(paged))
