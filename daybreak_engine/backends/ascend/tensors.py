"""Small helpers, and constants on the device. Those are never freed, since graphs hold their addresses."""

from functools import cache

import torch
from torch import Tensor

from quant.rtn import rotate

# Importing torch_npu fills this namespace, and `torch_npu.npu_rms_norm` is `npu.npu_rms_norm`.
npu = torch.ops.npu


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


def joined(parts: list[Tensor], dimension: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


def write_rows(table: Tensor, indices: Tensor, rows: Tensor) -> None:
    """`table[indices] = rows`, in place in a contiguous table."""
    flat = rows.reshape(len(indices), -1).contiguous()
    npu.npu_scatter_nd_update_(table.view(-1, flat.shape[1]), indices[:, None], flat)


@cache
def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)


@cache
def causal_mask(device: torch.device) -> Tensor:
    """The attention operator takes this one mask for every length. 1 hides."""
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1).to(device)


def hadamard_gain(size: int) -> float:
    """What `hadamard` lacks of being orthonormal."""
    return float(2 ** ((size.bit_length() - 1) // 2) / size**0.5) if size else 1.0


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its entries are powers of two, which 16 bits hold exactly."""
    return (rotate(torch.eye(size), size) / hadamard_gain(size)).half().to(dtype).to(device)
