"""What the engine needs of a GPU or an NPU besides its operators: streams, and a count of its memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class DeviceMemory:
    """In bytes."""

    total: int
    free: int
    held: int  # By this process, between steps.
    step: int  # What steps need on top of that.


class Accelerator:
    def __init__(self, device: torch.device, runtime: Any = None) -> None:
        """`runtime` is `torch.cuda` or `torch.npu`, which have the same interface."""
        self.runtime = runtime or torch.get_device_module(device)
        self._index = self.runtime.current_device() if device.index is None else device.index
        self._copy_stream = self.runtime.Stream(self._index)
        # Held during each copy. Hold it to capture a graph, which another thread's wait would break.
        self.copy_lock = threading.Lock()

    def synchronize(self) -> None:
        """Wait for what this thread has asked of the device, but not for other threads' copies."""
        self.runtime.current_stream(self._index).synchronize()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Work on the second stream, beside any running step, and finish before leaving. For any thread."""
        self.runtime.set_device(self._index)  # A thread starts with no device of its own.
        with self.copy_lock, self.runtime.stream(self._copy_stream):
            yield
            self._copy_stream.synchronize()

    @property
    def peak_bytes(self) -> int:
        return int(self.runtime.max_memory_reserved(self._index))

    def measure(self, steps: Callable[[], None]) -> DeviceMemory:
        runtime, index = self.runtime, self._index
        runtime.empty_cache()
        runtime.reset_peak_memory_stats(index)
        steps()
        self.synchronize()
        peak = self.peak_bytes
        runtime.empty_cache()
        (free, total), held = runtime.mem_get_info(index), runtime.memory_reserved(index)
        # Twice, because graphs keep their memory apart from that of eager steps.
        return DeviceMemory(total, free, held, step=2 * (peak - held))
