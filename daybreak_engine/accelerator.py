"""Wraps what the engine needs from a GPU or an NPU besides operators: streams and memory statistics."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class DeviceMemory:
    """Holds an accelerator's memory figures from a profile run, in bytes."""

    total: int
    free: int
    held: int  # Reserved by this process between steps.
    step: int  # Needed by running steps on top of `held`.


class Accelerator:
    """Manages one GPU or NPU: synchronization, a second stream for copies, and memory measurement."""

    def __init__(self, device: torch.device, runtime: Any = None) -> None:
        """Wrap `device`. `runtime` is `torch.cuda` or `torch.npu`, which have the same interface.

        With None, the runtime is chosen by the device's type.
        """
        self.runtime = runtime or torch.get_device_module(device)
        self._index = self.runtime.current_device() if device.index is None else device.index
        self._copy_stream = self.runtime.Stream(self._index)
        # Held during each copy. Graph capture takes it too, because a copy's synchronization would break the
        # capture.
        self.copy_lock = threading.Lock()

    def synchronize(self) -> None:
        """Wait for the work on this thread's current stream, but not for other threads' copies."""
        self.runtime.current_stream(self._index).synchronize()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Run the enclosed device work on the copy stream, and wait for it on exit.

        The work may overlap a running step, but waits for other copies and for graph capture (`copy_lock`).
        Any thread may use this.
        """
        self.runtime.set_device(self._index)  # A new thread has no current device.
        with self.copy_lock, self.runtime.stream(self._copy_stream):
            yield
            self._copy_stream.synchronize()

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
