"""Captures decode steps as CUDA graphs."""

from collections.abc import Callable
from typing import Any

from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.graphs import GraphCapturer, HostTraffic


class CudaGraphs(GraphCapturer):
    """Captures CUDA graphs that all share one memory pool.

    Sharing is safe because graphs run one at a time, and each writes its result to a buffer that the model
    runner owns.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._cuda = accelerator, accelerator.runtime
        self._stream, self._pool = self._cuda.Stream(), self._cuda.graph_pool_handle()
        # Keeps the graphs alive, because a memory pool cannot be reused once all its graphs have been freed.
        self._graphs: list[Any] = []
        # True throughout `capture_graph`, where no launch may depend on the batch's current lengths.
        self.is_capturing = False

    def capture_graph(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` eagerly, then capture it. Return the graph's replay, or `step` if it cannot be captured.

        The eager run compiles the kernels. The capture executes nothing, so the KV cache and recurrent state
        are updated only once. A host-device sync in the step, or a failed capture, also disables all later
        captures.
        """
        self.is_capturing = True
        try:
            return self._run_and_capture(step)
        finally:
            self.is_capturing = False

    def _run_and_capture(self, step: Callable[[], None]) -> Callable[[], None]:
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
        """Capture `step` on a side stream, and return the graph.

        This avoids `torch.cuda.graph`, which empties the allocator's cache on each use, and leaves its stream
        current after a failure.
        """
        graph = self._cuda.CUDAGraph()
        self._accelerator.synchronize()
        with self._accelerator.copy_lock, self._cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph
