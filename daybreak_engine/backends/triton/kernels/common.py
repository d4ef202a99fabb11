"""How tensors reach a kernel, how work is cut to the card's size, and steps that kernels share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TILE_VALUES = 2048  # What a program of a row-wise kernel takes, unless one row is longer.

# These change from step to step. Triton would compile again for 1, and for multiples of 16.
kernel = triton.jit(do_not_specialize=["rows", "vectors", "sequences", "splits", "pairs", "first_row"])


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int  # The most that one program may use.

    def splits(self, programs: int, maximum: int) -> int:
        """Into how many parts to cut each program's loop, so that every processor gets about two."""
        return max(1, min(maximum, 2 * self.processors // programs))

    def stages(self, stage_bytes: int, other_bytes: int, maximum: int) -> int:
        """How many of a loop's loads can be in flight."""
        return max(1, min(maximum, (self.shared_bytes - other_bytes) // stage_bytes))


H100 = Card(processors=132, shared_bytes=227 << 10)


class Rows(NamedTuple):
    """[rows, width] or [rows, heads, width], with its strides."""

    data: Tensor
    row: int
    head: int


class Pages(NamedTuple):
    """[pages, heads, entries, width], with its strides."""

    data: Tensor
    page: int
    head: int
    entry: int
    channel: int


class Step(NamedTuple):
    positions: Tensor
    row_starts: Tensor
    slots: Tensor
    table: Tensor
    table_row: int


def as_rows(x: Tensor) -> Rows:
    x = x if x.stride(-1) == 1 else x.contiguous()
    return Rows(x, x.stride(0), x.stride(1) if x.ndim == 3 else 0)


def as_pages(pages: Tensor) -> Pages:
    return Pages(pages, *pages.stride())


def with_scales(pages: Tensor | Int8Pages) -> tuple[Pages, Pages | None]:
    if isinstance(pages, Int8Pages):
        return as_pages(pages.codes), as_pages(pages.scales)
    return as_pages(pages), None


def as_step(batch: ForwardBatch) -> Step:
    return Step(batch.positions, batch.row_starts, batch.slots, batch.page_table, batch.page_table.stride(0))


def empty(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (count - 1).bit_length())


def row_tile(width: int, maximum: int = 32) -> tuple[int, int, int]:
    """The rows and columns of a tile that holds whole rows, and the warps to work on it."""
    columns = power_of_two(width)
    return max(1, min(maximum, TILE_VALUES // columns)), columns, max(4, min(16, columns // 512))


def count_tiles(batch: ForwardBatch, tokens: int) -> int:
    """The programs that `locate` needs."""
    rows = len(batch.positions)
    return rows if tokens == 1 else rows // tokens + len(batch.slots)


@triton.jit
def locate(step, sequences, tile, TOKENS: tl.constexpr):
    """A tile's sequence, that sequence's first row, the tile's first row, and the sequence's end.

    No tile spans two sequences. The host does not know their lengths, so each gets a spare tile,
    which may start past its end.
    """
    SPARE: tl.constexpr = 1 if TOKENS > 1 else 0
    sequence = -1
    for first in range(0, sequences, 128):
        numbers = first + tl.arange(0, 128)
        starts = tl.load(step.row_starts + numbers, numbers < sequences, 0)
        sequence += tl.sum(
            ((starts // TOKENS + SPARE * numbers <= tile) & (numbers < sequences)).to(tl.int32)
        )
    start = tl.load(step.row_starts + sequence)
    first_row = start + (tile - start // TOKENS - SPARE * sequence) * TOKENS
    return tl.cast(sequence, tl.int64), start, first_row, tl.load(step.row_starts + sequence + 1)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """From float32, to the nearest value."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter would cut the bits off.
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dot(a, b, total=None):
    """A matrix product on tensor cores. Float32 takes three passes, to keep its precision."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter would multiply the bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total
