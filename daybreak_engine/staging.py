"""Moves data between the host and a device without making the host wait for the device.

`Staging` is the interface, and its implementation for the CPU, where work has ended when its call returns.
`accelerator.Accelerator` overrides it with pinned memory, streams and events. Every backend has one of the
two as `staging`, so callers need no branch for the device.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HOST = torch.device("cpu")


class Event(Protocol):
    """Marks a point in a stream's work, as `torch.cuda.Event` does. Any thread may query or wait for it."""

    def query(self) -> bool:
        """Return whether the device has finished all the work before this point."""

    def synchronize(self) -> None:
        """Wait, without the GIL, until the device has finished all the work before this point."""


class _PastEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


@dataclass(slots=True)
class Download:
    """Holds tensors that are on their way to the host, and the event that marks their arrival."""

    event: Event
    _arrays: list[NDArray[Any]]

    def result(self) -> list[NDArray[Any]]:
        """Wait for the event, and return the tensors as NumPy arrays, which nothing will overwrite."""
        self.event.synchronize()
        return self._arrays


class Staging:
    """Uploads and downloads tensors in the order of the current stream's other work.

    Each copy gets a staging buffer of its own, so any number of steps may be in flight. Nothing here may be
    called inside a captured graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized host tensor that `copy_(..., non_blocking=True)` can use without a wait.

        The tensor may be dropped while such a copy is pending, but not read or written.
        """
        return torch.empty(shape, dtype=dtype, device=HOST)

    def upload(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        """Start copying `array` to the device, and return the device's tensor. `array` is free on return.

        `out`, if given, receives the copy. It must be contiguous, and of the array's shape and dtype.
        """
        source = torch.from_numpy(array.copy())
        return source.to(self.device) if out is None else out.copy_(source)

    def download(self, *tensors: Tensor) -> Download:
        """Start copying `tensors` to the host. Work that is enqueued later may overwrite them."""
        return Download(self.record(), [x.numpy().copy() for x in tensors])

    def record(self) -> Event:
        """Return an event that marks the end of the work enqueued so far on the current stream."""
        return _PastEvent()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Run the enclosed device work on the copy stream, and wait for it on exit. Any thread may use this.

        The work waits for other copies and for graph capture, but not for steps. Before touching memory that
        a step in flight writes, wait for an event that was recorded after that step.
        """
        yield


def torch_dtype(array: NDArray[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, array.dtype)).dtype
