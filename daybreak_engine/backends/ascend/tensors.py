"""Holds small tensor helpers, and constants that are cached on the device.

The constants are never freed, because captured graphs hold their addresses.
"""

from functools import cache

import torch
from torch import Tensor

from quant.rtn import rotate

# Importing torch_npu fills this namespace, and `torch_npu.npu_rms_norm` is `npu.npu_rms_norm`.
npu = torch.ops.npu


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` as a contiguous tensor of `dtype`."""
    return x.to(dtype).contiguous()


def concat(parts: list[Tensor], dimension: int = 0) -> Tensor:
    """Concatenate `parts`, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


def write_rows(table: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Set `table[indices] = rows` in place. `table` must be contiguous."""
    flat = rows.reshape(len(indices), -1).contiguous()
    npu.npu_scatter_nd_update_(table.view(-1, flat.shape[1]), indices[:, None], flat)


@cache
def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a cached tensor that is filled with `value`. Callers must not modify it."""
    return torch.full(shape, value, dtype=dtype, device=device)


@cache
def causal_mask(device: torch.device) -> Tensor:
    """Return the 2048 x 2048 causal mask that the NPU's attention operator takes for any sequence length.

    A value of 1 means masked.
    """
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1).to(device)


def hadamard_gain(size: int) -> float:
    """Return the factor by which the matrix from `hadamard(size)` must be multiplied to be orthonormal.

    That matrix is already scaled by a power of two, so the factor is 1 if `size` is a power of 4, and
    1/sqrt(2) for other powers of 2. It is folded into the weights' quantization scales. It is also 1 if
    `size` is 0, which means no rotation.
    """
    return float(2 ** ((size.bit_length() - 1) // 2) / size**0.5) if size else 1.0


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the Hadamard matrix, scaled so that its entries are powers of two and exact in 16 bits."""
    return (rotate(torch.eye(size), size) / hadamard_gain(size)).half().to(dtype).to(device)
