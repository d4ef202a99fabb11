"""Memory for operators' results."""

import ctypes
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

CACHE_LINE = 64


class Arena:
    """Hands a block out again as soon as its tensor dies, and never gives one back to the system.

    So results stay in cache, and the addresses in a recorded step stay valid. All recorded steps
    share the blocks: a result of the arena means nothing once another step has been replayed.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> Tensor:
        size = 1 << (rows * width * np.dtype(dtype).itemsize - 1).bit_length()
        free = self._free[size]
        block = free.pop() if free else _aligned(size)
        # The tensor's storage, and through it every view, keeps this array alive.
        lease = np.ndarray((rows, width), dtype, block.data)
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease)


def borrow(x: Tensor) -> Tensor:
    """The same memory, which like a tape it does not keep from being handed out again."""
    storage = x.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _aligned(size: int) -> NDArray[np.uint8]:
    padded = np.zeros(size + CACHE_LINE, np.uint8)
    return padded[-padded.ctypes.data % CACHE_LINE :][:size]
