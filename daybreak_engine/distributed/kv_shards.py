"""Works out which part of the KV cache a rank holds, and where that part lies in a serialized KV block.

KV is stored and transferred in a format that always covers the whole, unsharded model. Workers with different
parallel sizes can therefore exchange it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from daybreak_core.architectures.state import SCALES, PagedState, StateLayout

# Byte ranges (start, stop) of the whole model's serialized state. Concatenated, they are one rank's shard.
Spans = list[tuple[int, int]]
SLOT_ITEM_BYTES = 4


@dataclass(frozen=True)
class HeadShard:
    """Says which heads of one KV cache or recurrent state tensor a rank holds.

    `heads` is the total number of heads, and `held` is the rank's range of them. `axis` is the sharded
    dimension of a recurrent state. That dimension may consist of several sections that each cover all the
    heads, such as a convolution's queries, keys and values. `runs` has the sections' relative widths.
    """

    heads: int
    held: range
    axis: int = 0
    runs: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class StateShard:
    """Describes one rank's shard of the KV cache and the recurrent state.

    `layout` has the shard's tensor shapes. `block_spans` are the shard's byte ranges within a serialized KV
    block of the whole model, for a block of one token, and `slot_spans` are those within a serialized
    recurrent state.
    """

    layout: StateLayout
    block_spans: Spans  # In bytes per token. Multiply by the number of tokens in the block.
    slot_spans: Spans


def shard_state(
    whole: StateLayout,
    layers: range | None,
    cuts: Mapping[str, HeadShard],
    token_bytes: Callable[[PagedState], int],
) -> StateShard:
    """Return the part of the `whole` model's KV cache and recurrent state that one rank holds.

    `layers` are the layers of the rank's pipeline stage, or None for all. `cuts` maps the name of each tensor
    that is sharded by heads to the rank's heads, and the rank holds any other tensor of its layers in full.
    `token_bytes` returns a KV cache tensor's bytes per token. If the rank holds no KV cache tensor, the
    layout gets a small dummy one.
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
