"""Implements norms, gated activations, and the quantization of a matmul's input.

The quantization can be fused into the kernel of the norm or gated activation that precedes it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daybreak_core.architectures.layers import Gating
from daybreak_engine.backends.triton.kernels.common import as_rows, cdiv, downcast, empty, kernel, row_tile

# Inputs are padded with zeros to a multiple of this, so that a matmul's loop needs no mask.
INPUT_BLOCK = 128


@dataclass(frozen=True)
class InputFormat:
    """Describes how activations are quantized for a weight's matmul.

    Each token's vector gets an optional Hadamard rotation, is scaled so that its largest magnitude is
    `max_abs`, and is cast to `dtype`.
    """

    dtype: torch.dtype
    max_abs: float
    is_integer: bool = False  # Whether values are rounded to integers, even if `dtype` is a float dtype.
    rotation: int = 0  # The block size of the Hadamard rotation, or 0 for none.
    # The number of `dtype` values stored per activation. A second one holds the first one's rounding error.
    planes: int = 1

    @property
    def levels(self) -> int:
        """Return the number of butterfly stages in the Hadamard rotation."""
        return self.rotation.bit_length() - 1


class QuantizedInput(NamedTuple):
    """Holds a matmul's quantized input activations (`codes`), with one scale for each token or head."""

    codes: Tensor  # [rows, planes, padded width]
    scales: Tensor  # [rows]


def padded_inputs(width: int) -> int:
    return cdiv(width, INPUT_BLOCK) * INPUT_BLOCK


def _allocate(x: Tensor, vectors: int, input_format: InputFormat) -> QuantizedInput:
    codes = empty(x, vectors, input_format.planes, padded_inputs(x.shape[-1]), dtype=input_format.dtype)
    return QuantizedInput(codes, empty(x, vectors))


@triton.jit
def _hadamard(x, LEVELS: tl.constexpr):
    """Apply an orthonormal Hadamard transform to each block of 2^LEVELS channels, as `quant.rtn.rotate` does.

    Each of the `LEVELS` butterfly stages is written as a sum, which compiles to shuffles within a warp.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    second = tl.arange(0, 2)[None, :, None] == 1
    for level in tl.static_range(LEVELS):
        pairs = tl.reshape(x, (ROWS * COLUMNS >> (level + 1), 2, 1 << level))
        sums = tl.sum(pairs, 1, keep_dims=True)
        x = tl.reshape(tl.where(second, sums - 2 * pairs, sums), (ROWS, COLUMNS))
    return x * (1 << LEVELS) ** -0.5


@triton.jit
def _store_quantized(x, out, vector, is_row, PADDED: tl.constexpr, FORMAT: tl.constexpr):
    """Quantize each row of the tile `x` to the `InputFormat` `FORMAT`, and store values and scales in `out`.

    `vector` holds the rows' indices in `out`, and `is_row` masks the rows that exist. `PADDED` is the width
    of `out`. The columns of `x` beyond its real width must be zero.
    """
    PLANES: tl.constexpr = FORMAT.planes
    if FORMAT.rotation:
        x = _hadamard(x, FORMAT.levels)
    row_max = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
    tl.store(out.scales + vector, row_max / FORMAT.max_abs, is_row)
    x *= FORMAT.max_abs / row_max
    if FORMAT.is_integer:
        # Rounds to an integer: at 1.5 * 2^23, float32 has no fraction bits.
        x = (x + 12582912.0) - 12582912.0
    column = tl.arange(0, x.shape[1])[None, :]
    for plane in tl.static_range(PLANES):
        codes = downcast(x, out.codes.dtype.element_ty)
        tl.store(out.codes + (vector * PLANES + plane) * PADDED + column, codes, is_row & (column < PADDED))
        x -= codes.to(tl.float32)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def _gate(gate, up, GATING: tl.constexpr):
    A: tl.constexpr = GATING.gate_limit
    C: tl.constexpr = GATING.up_limit
    if GATING.activation == "situ":  # tanh(x) is 2 sigmoid(2x) - 1.
        gate = A * (2 * _sigmoid(gate * (2 / A)) - 1) * _sigmoid(gate)
        up = C * (2 * _sigmoid(up * (2 / C)) - 1)
    else:
        gate, up = tl.minimum(gate, A), tl.minimum(tl.maximum(up, -C), C)
        if GATING.activation == "silu":
            gate *= _sigmoid(gate)
        elif GATING.activation == "sigmoid":
            gate = _sigmoid(gate)
        elif GATING.activation == "gelu":
            gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        else:
            tl.static_assert(GATING.activation == "gelu_tanh")
            gate *= _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    return gate * up


@kernel
def _glu(gate, up, out, rows, width, GATING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < width)
    gates = tl.load(gate.data + row * gate.row + column, inside, 0.0)
    ups = tl.load(up.data + row * up.row + column, inside, 0.0)
    tl.store(out + row * width + column, _gate(gates, ups, GATING), inside)


def glu(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    (rows, width), out = gate.shape, empty(gate, *gate.shape)
    tile_rows, columns, _ = row_tile(min(width, 1024))
    grid = cdiv(rows, tile_rows), cdiv(width, columns)
    _glu[grid](as_rows(gate), as_rows(up), out, rows, width, gating, tile_rows, columns)
    return out


@kernel
def _quantize(
    x, up, topk_ids, out, vectors, heads, width,
    GATING: tl.constexpr, FORMAT: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    vector = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_row = vector < vectors
    if topk_ids is not None:
        is_row &= tl.load(topk_ids + vector, is_row, -1) >= 0
    inside = is_row & (column < width)
    values = tl.load(x.data + vector // heads * x.row + vector % heads * x.head + column, inside, 0.0)
    if up is not None:
        values = _gate(values, tl.load(up.data + vector * up.row + column, inside, 0.0), GATING)
    _store_quantized(values, out, vector, is_row, PADDED, FORMAT)


def quantize_inputs(
    x: Tensor,
    input_format: InputFormat,
    up: Tensor | None = None,
    gating: Gating | None = None,
    topk_ids: Tensor | None = None,
) -> QuantizedInput:
    """Quantize the activations `x` for a matmul, with one scale per token, or per head if `x` has heads.

    If `up` is given, the kernel first computes the gated activation `glu(x, up, gating)`, and quantizes that.
    If `topk_ids` is given, `x` has one row per (token, expert) pair, and rows whose id is -1 are left
    uninitialized in the result.
    """
    vectors, width, padded = x.shape[:-1].numel(), x.shape[-1], padded_inputs(x.shape[-1])
    out, (rows, columns, warps) = _allocate(x, vectors, input_format), row_tile(padded)
    _quantize[(cdiv(vectors, rows),)](
        as_rows(x), None if up is None else as_rows(up), topk_ids, out, vectors, vectors // len(x), width,
        gating, input_format, padded, rows, columns, num_warps=warps,
    )  # fmt: skip
    return out


@kernel
def _normalize(
    x, y, y_factor, total, weight, bias, eps, out, quantized, vectors, heads, width,
    FORMAT: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    vector = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, offset = (vector < vectors) & (column < width), vector * width + column
    values = tl.load(x.data + vector // heads * x.row + vector % heads * x.head + column, inside, 0.0)
    if y is not None:
        values += y_factor * tl.load(y.data + vector * y.row + column, inside, 0.0)
        tl.store(total + offset, values, inside)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    if weight is not None:
        values *= tl.load(weight + column, column < width, 0.0)
    if bias is not None:
        values += tl.load(bias + column, column < width, 0.0)
    tl.store(out + offset, values, inside)
    if quantized is not None:
        _store_quantized(values, quantized, vector, vector < vectors, PADDED, FORMAT)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    y: Tensor | None = None,
    y_factor: float = 1.0,
    input_format: InputFormat | None = None,
) -> tuple[Tensor, Tensor, QuantizedInput | None]:
    """Run the fused kernel for a residual add, a norm and activation quantization.

    Return (the residual, the normalized residual, the quantized normalized residual). The residual is
    `x + y * y_factor`, or `x` if there is no `y`. The third item is None without `input_format`. The norm is
    LayerNorm if there is a bias, and otherwise RMSNorm.
    """
    vectors, width = x.shape[:-1].numel(), x.shape[-1]
    total, out = x if y is None else empty(x, *x.shape), empty(x, len(x), x.shape[1:].numel())
    quantized, padded = (
        (_allocate(x, vectors, input_format), padded_inputs(width)) if input_format else (None, 0)
    )
    rows, columns, warps = row_tile(padded or width)
    _normalize[(cdiv(vectors, rows),)](
        as_rows(x), None if y is None else as_rows(y), float(y_factor), total, weight, bias, float(eps), out,
        quantized, vectors, vectors // len(x), width, input_format, padded, rows, columns, num_warps=warps,
    )  # fmt: skip
    return total, out, quantized
