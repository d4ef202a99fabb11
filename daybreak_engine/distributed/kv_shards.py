"""Works out which part of the KV cache a rank holds, and where that part lies in the stored format.

The stored format always describes the whole model, so workers of different parallel sizes can exchange state.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from daybreak_core.architectures.state import SCALES, PagedState, StateLayout

# Byte ranges (start, stop) of the stored format. Concatenated, they are one rank's shard.
Spans = list[tuple[int, int]]
SLOT_ITEM_BYTES = 4


@dataclass(frozen=True)
class HeadShard:
    """Describes how a state is sharded by heads: it has `heads` in all, and this rank holds those in `held`.

    Along `axis`, a recurrent state may consist of several sections that each cover all the heads, such as a
    convolution's queries, keys and values. `runs` has the sections' relative widths.
    """

    heads: int
    held: range
    axis: int = 0
    runs: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class StateShard:
    """Holds the layout of one rank's KV and recurrent state, and its byte ranges in the stored format."""

    layout: StateLayout
    block_spans: Spans  # In bytes per token. Multiply by the number of tokens in the block.
    slot_spans: Spans


def shard_state(
    whole: StateLayout,
    layers: range | None,
    cuts: Mapping[str, HeadShard],
    token_bytes: Callable[[PagedState], int],
) -> StateShard:
    """Return the shard of the model's state that a rank holds.

    `layers` are the rank's pipeline stage, or None for all. `cuts` has the states that are sharded by heads,
    by name. Any other state of those layers is held whole.
    """

    def cut_of(name: str) -> HeadShard | None:
        is_held = layers is None or int(name.partition(".")[0]) in layers
        return cuts.get(name.removesuffix(SCALES), HeadShard(1, range(1))) if is_held else None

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
    # A pipeline stage with only recurrent layers gets a dummy paged state, because sizes are in pages.
    layout = StateLayout(tuple(paged) or (PagedState("unused", 1, 2),), tuple(slots))
    return StateShard(layout, block_spans, slot_spans)


def _spans(offset: int, size: int, repeats: int, cut: HeadShard) -> Spans:
    spans, unit = [], size // repeats // sum(cut.runs) // cut.heads
    for head in [run * unit for run in cut.runs] * repeats:
        spans.append((offset + cut.held.start * head, offset + cut.held.stop * head))
        offset += cut.heads * head
    return spans
