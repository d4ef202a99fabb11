"""Defines the kernels' argument types, the helpers that size their launches, and shared device functions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The number of values that one program of a row-wise kernel handles, unless a single row is longer.
TILE_VALUES = 2048

# The decorator for kernels. The listed arguments change from step to step, and Triton would otherwise compile
# separate variants for a value of 1 and for multiples of 16.
kernel = triton.jit(
    do_not_specialize=[
        *("rows", "vectors", "sequences", "splits", "pairs", "first_row"),
        *("shift", "has_drafts", "bitmask_bytes"),
    ]
)


@dataclass(frozen=True)
class GpuProperties:
    """Holds the GPU's SM count and shared memory size, from which launch parameters are chosen."""

    num_sms: int
    shared_bytes: int  # The maximum shared memory that one program may use.

    def splits(self, programs: int, maximum: int) -> int:
        """Return the split-K or split-KV factor, from 1 to `maximum`, that gives each SM about two programs.

        `programs` is the size of the launch grid before splitting.
        """
        return max(1, min(maximum, 2 * self.num_sms // programs))

    def stages(self, stage_bytes: int, other_bytes: int, maximum: int) -> int:
        """Return how many software pipeline stages, from 1 to `maximum`, fit in a program's shared memory.

        Each stage needs `stage_bytes`, and the kernel needs `other_bytes` for everything else. The result is
        1 even if no stage fits.
        """
        return max(1, min(maximum, (self.shared_bytes - other_bytes) // stage_bytes))


H100 = GpuProperties(num_sms=132, shared_bytes=227 << 10)


class StridedRows(NamedTuple):
    """Passes a [rows, width] or [rows, heads, width] tensor to a kernel, with its row and head strides."""

    data: Tensor
    row: int
    head: int


class StridedPages(NamedTuple):
    """Passes a [pages, heads, entries, width] cache tensor to a kernel, with each dimension's stride."""

    data: Tensor
    page: int
    head: int
    entry: int
    channel: int


class BatchTensors(NamedTuple):
    """Passes the index tensors of a `ForwardBatch` to a kernel, with the page table's row stride."""

    positions: Tensor
    row_starts: Tensor
    slots: Tensor
    table: Tensor
    table_row: int


def as_rows(x: Tensor) -> StridedRows:
    """Return `x` and its strides as one kernel argument. `x` is copied unless its last stride is 1."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return StridedRows(x, x.stride(0), x.stride(1) if x.ndim == 3 else 0)


def as_pages(pages: Tensor) -> StridedPages:
    return StridedPages(pages, *pages.stride())


def with_scales(pages: Tensor | Int8Pages) -> tuple[StridedPages, StridedPages | None]:
    """Return (values, scales) kernel arguments for a paged KV cache tensor. Only an int8 cache has scales."""
    if isinstance(pages, Int8Pages):
        return as_pages(pages.codes), as_pages(pages.scales)
    return as_pages(pages), None


def as_step(batch: ForwardBatch) -> BatchTensors:
    return BatchTensors(
        batch.positions, batch.row_starts, batch.slots, batch.page_table, batch.page_table.stride(0)
    )


def empty(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate an uninitialized tensor on the same device as `like`."""
    return torch.empty(shape, dtype=dtype, device=like.device)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, minimum: int = 1) -> int:
    """Round `count` up to a power of two, and return at least `minimum`."""
    return max(minimum, 1 << (count - 1).bit_length())


def row_tile(width: int, maximum: int = 32) -> tuple[int, int, int]:
    """Choose the tile for a row-wise kernel, such as a norm, and return (rows, columns, num_warps).

    The tile holds as many whole rows as fit in `TILE_VALUES` values, but at least one and at most `maximum`.
    Its columns are `width` rounded up to a power of two.
    """
    columns = power_of_two(width)
    return max(1, min(maximum, TILE_VALUES // columns)), columns, max(4, min(16, columns // 512))


def vocabulary_tile(width: int) -> tuple[int, int]:
    """Return the (rows, columns) of a tile of `TILE_VALUES` logits. Only whole rows share a tile."""
    columns = min(TILE_VALUES, power_of_two(width, 16))
    return TILE_VALUES // columns, columns


def count_tiles(batch: ForwardBatch, tokens: int) -> int:
    """Return the grid size for a kernel in which each program handles up to `tokens` tokens of one sequence.

    The count is an upper bound that depends only on the batch's shape. Each program finds its tokens with
    `locate`.
    """
    rows = len(batch.positions)
    return rows if tokens == 1 else rows // tokens + len(batch.slots)


@triton.jit
def locate(step, sequences, tile, TOKENS: tl.constexpr):
    """Map the program index `tile` to the sequence, and the up to `TOKENS` tokens of it, that it handles.

    `step` holds the batch's index tensors, and `sequences` is the number of sequences. Return (sequence
    index, sequence's first token, tile's first token, sequence's end), where the last three are indices into
    the batch and the end is exclusive.

    No tile spans two sequences. The grid size cannot depend on the sequences' lengths, so if `TOKENS` > 1
    each sequence gets one extra tile, which may start past the sequence's end.
    """
    EXTRA: tl.constexpr = 1 if TOKENS > 1 else 0
    sequence = -1
    for first in range(0, sequences, 128):
        numbers = first + tl.arange(0, 128)
        starts = tl.load(step.row_starts + numbers, numbers < sequences, 0)
        sequence += tl.sum(
            ((starts // TOKENS + EXTRA * numbers <= tile) & (numbers < sequences)).to(tl.int32)
        )
    start = tl.load(step.row_starts + sequence)
    first_row = start + (tile - start // TOKENS - EXTRA * sequence) * TOKENS
    return tl.cast(sequence, tl.int64), start, first_row, tl.load(step.row_starts + sequence + 1)


@triton.jit
def downcast(x, DTYPE: tl.constexpr):
    """Convert float32 `x` to `DTYPE`, rounding to the nearest value if that is a float dtype."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter would truncate instead of rounding.
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dot(a, b, total=None):
    """Return `a @ b + total` from the tensor cores. Float32 uses three TF32 passes to keep its precision."""
    if INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter would multiply the bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total
