"""Decode steps as CUDA graphs."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.accelerator import Accelerator

log = logging.getLogger(__name__)

# Each brings a tensor's contents to Python, whose decisions a graph would freeze.
HOST_READS = frozenset(
    {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"}
)


class HostReads(TorchFunctionMode):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in HOST_READS and isinstance(args[0], Tensor):
            self.names.add(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class Graphs:
    """They share their memory: one runs at a time, and leaves its result in a buffer of the runner's."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._cuda = accelerator, accelerator.runtime
        self._stream, self._pool = self._cuda.Stream(), self._cuda.graph_pool_handle()
        self._graphs: list[Any] = []  # A pool whose graphs have all gone cannot be used again.
        self.eager_cause: str | None = None

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """The step runs once, which compiles its kernels. Capturing runs nothing, so no state moves twice."""
        with HostReads() as reads:
            step()
        if self.eager_cause:
            return step
        if reads.names:
            self.eager_cause = f"an operator waits for the GPU in {', '.join(sorted(reads.names))}"
        else:
            try:
                self._graphs.append(self._capture(step))
            except RuntimeError as error:
                self.eager_cause = "a capture failed: " + str(error).partition("\n")[0]
        if self.eager_cause:
            log.warning("Decode steps run eagerly, which is slower, because %s", self.eager_cause)
            return step
        replay: Callable[[], None] = self._graphs[-1].replay
        return replay

    def _capture(self, step: Callable[[], None]) -> Any:
        """`torch.cuda.graph` would empty the cache each time, and keep its stream after a failure."""
        graph = self._cuda.CUDAGraph()
        self._accelerator.synchronize()
        with self._accelerator.copy_lock, self._cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph
