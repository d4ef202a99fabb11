"""Decode steps as CUDA graphs."""

from collections.abc import Callable
from typing import Any

from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.graphs import GraphCapturer, HostTraffic


class CudaGraphs(GraphCapturer):
    """They share their memory: one runs at a time, and leaves its result in a buffer of the runner's."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._cuda = accelerator, accelerator.runtime
        self._stream, self._pool = self._cuda.Stream(), self._cuda.graph_pool_handle()
        self._graphs: list[Any] = []  # A pool whose graphs have all gone cannot be used again.

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        """The step runs once, which compiles its kernels. Capturing runs nothing, so no state moves twice."""
        with HostTraffic() as traffic:
            step()
        if self.eager_cause:
            return step
        if traffic.names:
            self.stop(f"an operator waits for the GPU in {traffic}")
            return step
        try:
            self._graphs.append(self._capture(step))
        except RuntimeError as error:
            self.stop("a capture failed: " + str(error).partition("\n")[0])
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
