"""A rank's share of the state, and where it lies in the stored bytes, which know nothing of ranks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from daybreak_core.architectures.state import SCALES, PagedState, StateLayout

Spans = list[tuple[int, int]]  # (start, stop) in the stored bytes, which joined are the rank's own.
SLOT_ITEM_BYTES = 4


@dataclass(frozen=True)
class Cut:
    """A state's heads, and those that a rank holds.

    Along `axis`, a slot state may go through the heads several times. `runs` has those runs' relative widths.
    """

    heads: int
    held: range
    axis: int = 0
    runs: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class StateShare:
    layout: StateLayout
    block_spans: Spans  # For one token. Multiply by a block's tokens.
    slot_spans: Spans


def share_state(
    whole: StateLayout,
    layers: range | None,
    cuts: Mapping[str, Cut],
    token_bytes: Callable[[PagedState], int],
) -> StateShare:
    def cut_of(name: str) -> Cut | None:
        is_held = layers is None or int(name.partition(".")[0]) in layers
        return cuts.get(name.removesuffix(SCALES), Cut(1, range(1))) if is_held else None

    paged, block_spans, offset = [], [], 0
    for pages in whole.paged:
        size = token_bytes(pages)
        if cut := cut_of(pages.name):
            paged.append(replace(pages, heads=pages.heads // cut.heads * len(cut.held)))
            block_spans += _spans(offset, size, 1, cut)
        offset += size

    slots, slot_spans, offset = [], [], 0
    for slot in whole.slots:
        size, shape = math.prod(slot.shape) * SLOT_ITEM_BYTES, list(slot.shape)
        if cut := cut_of(slot.name):
            shape[cut.axis] = shape[cut.axis] // cut.heads * len(cut.held)
            slots.append(replace(slot, shape=tuple(shape)))
            slot_spans += _spans(offset, size, math.prod(shape[: cut.axis]), cut)
        offset += size
    # A stage of recurrent layers alone still counts in pages.
    layout = StateLayout(tuple(paged) or (PagedState("unused", 1, 2),), tuple(slots))
    return StateShare(layout, block_spans, slot_spans)


def _spans(offset: int, size: int, repeats: int, cut: Cut) -> Spans:
    spans, unit = [], size // repeats // sum(cut.runs) // cut.heads
    for head in [run * unit for run in cut.runs] * repeats:
        spans.append((offset + cut.held.start * head, offset + cut.held.stop * head))
        offset += cut.heads * head
    return spans
