"""What a model remembers about a sequence. Paging, transfer and planning work from this alone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PagedState:
    """`heads` x `width` values for each token, in the KV dtype, kept in pages."""

    name: str
    heads: int
    width: int
    # Queries are scored against it, so a back end may want its tokens side by side in memory.
    is_key: bool = False
    # One entry stands for an aligned run of this many tokens. It divides 32 and the width.
    pool: int = 1


@dataclass(frozen=True)
class SlotState:
    """float32 values for each sequence, whatever its length, kept in a slot. They start at zero."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StateLayout:
    """Every layer's state, in the order in which stored blocks and snapshots hold it."""

    paged: tuple[PagedState, ...]
    slots: tuple[SlotState, ...] = ()
