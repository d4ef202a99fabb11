"""Allocates the operators' output tensors from reusable buffers whose addresses never change."""

import ctypes
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

CACHE_LINE = 64


class Arena:
    """Allocates tensors from free lists of buffers whose sizes are powers of two.

    A buffer can be reused as soon as its tensor and all views of it are garbage-collected, and is not
    returned to the system while the arena lives. So results stay in the processor's cache, and the addresses
    in a captured graph stay valid. All graphs share the buffers, so replaying one graph may overwrite any
    tensor that came from the arena.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> Tensor:
        """Return an uninitialized [rows, width] tensor that is aligned to a cache line."""
        size = 1 << (rows * width * np.dtype(dtype).itemsize - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else _aligned(size)
        # The tensor's storage, and through it every view, keeps this array alive.
        array = np.ndarray((rows, width), dtype, buffer.data)
        weakref.finalize(array, free.append, buffer)
        return torch.from_numpy(array)


def borrow(x: Tensor) -> Tensor:
    """Return a non-owning view of `x`, which does not keep the memory of `x` reserved in the `Arena`.

    A captured graph keeps such views for its torch calls, just as it keeps raw addresses for its C++ calls.
    The arena can then still reuse the buffer for later results.
    """
    storage = x.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _aligned(size: int) -> NDArray[np.uint8]:
    padded = np.zeros(size + CACHE_LINE, np.uint8)
    return padded[-padded.ctypes.data % CACHE_LINE :][:size]
