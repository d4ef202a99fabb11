"""Wraps what the engine needs from a GPU or an NPU besides operators: copies, events and memory statistics.

Work on an accelerator is asynchronous: a call puts it on a stream and returns. Steps run in order on the
compute stream, which is every thread's current stream. KV blocks move on a second stream, the copy stream.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_engine.staging import HOST, Download, Event, Staging, torch_dtype


@dataclass(frozen=True)
class DeviceMemory:
    """Holds an accelerator's memory figures from a profile run, in bytes."""

    total: int
    free: int
    held: int  # Reserved by this process between steps.
    step: int  # Needed by running steps on top of `held`.


@dataclass(frozen=True)
class _DeviceEvent:
    """Lets any thread use an event. torch_npu's events do not select their device themselves."""

    event: Event
    accelerator: "Accelerator"

    def query(self) -> bool:
        self.accelerator.make_current()
        return self.event.query()

    def synchronize(self) -> None:
        self.accelerator.make_current()
        self.event.synchronize()


class Accelerator(Staging):
    """Manages one GPU or NPU: asynchronous copies, events, the copy stream, and memory measurement.

    `Staging` documents the methods that it shares with the CPU.
    """

    def __init__(self, device: torch.device, runtime: Any = None) -> None:
        """Wrap `device`. `runtime` is `torch.cuda` or `torch.npu`, which have the same interface.

        With None, the runtime is chosen by the device's type.
        """
        super().__init__(device)
        self.runtime = runtime or torch.get_device_module(device)
        self._index = self.runtime.current_device() if device.index is None else device.index
        self._copy_stream = self.runtime.Stream(self._index)
        # Held during each copy. Graph capture takes it too, because a copy's synchronization would break the
        # capture.
        self.copy_lock = threading.Lock()

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # Torch caches pinned memory, and reuses a freed block only after the copies that use it have ended.
        return torch.empty(shape, dtype=dtype, device=HOST, pin_memory=self.device.type != "cpu")

    def upload(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        # A copy from pageable memory would wait for the stream.
        staged = self.pinned(array.shape, torch_dtype(array))
        staged.numpy()[...] = array
        if out is None:
            out = torch.empty(array.shape, dtype=staged.dtype, device=self.device)
        return out.copy_(staged, non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        buffers = [self.pinned(x.shape, x.dtype).copy_(x.contiguous(), non_blocking=True) for x in tensors]
        return Download(self.record(), [buffer.numpy() for buffer in buffers])

    def record(self) -> Event:
        # Without `blocking`, a thread that waits for CUDA spins. torch_npu accepts the flag and ignores it.
        event: Event = self.runtime.Event(blocking=True)
        self.runtime.current_stream(self._index).record_event(event)
        return _DeviceEvent(event, self)

    def make_current(self) -> None:
        """Make this device the calling thread's current one. A new thread has none."""
        self.runtime.set_device(self._index)

    def synchronize(self) -> None:
        """Wait for the work on this thread's current stream, but not for other threads' copies."""
        self.runtime.current_stream(self._index).synchronize()

    @contextmanager
    def copying(self) -> Iterator[None]:
        self.make_current()
        with self.copy_lock, self.runtime.stream(self._copy_stream):
            try:
                yield
            finally:  # Even after an error, no copy may outlive the block: its pages may get a new owner.
                self.record().synchronize()

    @property
    def peak_bytes(self) -> int:
        """Return the most device memory that this process has reserved since the peak was last reset."""
        return int(self.runtime.max_memory_reserved(self._index))

    def measure(self, steps: Callable[[], None]) -> DeviceMemory:
        """Call `steps`, which runs dummy forward passes, and return the device's memory figures.

        The result's `step` is twice the extra memory that the call needed at its peak. This also empties the
        allocator's cache and resets `peak_bytes`.
        """
        runtime, index = self.runtime, self._index
        runtime.empty_cache()
        runtime.reset_peak_memory_stats(index)
        steps()
        self.synchronize()
        peak = self.peak_bytes
        runtime.empty_cache()
        (free, total), held = runtime.mem_get_info(index), runtime.memory_reserved(index)
        # Doubled, because captured graphs use a memory pool apart from that of eager steps.
        return DeviceMemory(total, free, held, step=2 * (peak - held))
