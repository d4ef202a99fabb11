"""Captures decode steps as NPU graphs. A step that cannot be captured runs eagerly."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode

from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.ascend.metadata import StepMetadata
from daybreak_engine.backends.graphs import GraphCapturer, HostTraffic
from daybreak_engine.backends.paging import extents

# Runs a step, and returns its metadata, or None if no operator needed any.
StepFunction = Callable[[], StepMetadata | None]


class NpuGraphs(GraphCapturer):
    """Captures NPU graphs that all share one memory pool.

    Sharing is safe because graphs run one at a time, and keep nothing in the pool between replays.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._runtime = accelerator, accelerator.runtime
        self._pool = self._runtime.graph_pool_handle()
        # Keeps the graphs alive, because a memory pool cannot be reused once all its graphs have been freed.
        self._captured: list[Any] = []

    def capture_graph(self, step: StepFunction) -> Callable[[], None]:
        """Run `step` once, and return a function that runs it again, by NPU graph replay where possible.

        A graph holds one attention call per layer. Whenever the batch is too large for one call, the returned
        function runs the step eagerly. If the batch was too large at capture time, a later run retries the
        capture. The step always runs eagerly if it has draft tokens, or if capture is disabled before it gets
        a graph. A host-device sync in the step, or a failed capture, disables all later captures.
        """
        replay: Callable[[], bool] | None = None

        def run() -> None:
            nonlocal replay
            if replay is None and not self.eager_cause:
                replay = self._run_and_capture(step)
            elif replay is None or not replay():
                step()

        run()
        return run

    def _run_and_capture(self, step: StepFunction) -> Callable[[], bool] | None:
        """Run `step` eagerly, then capture it. Return a replay function, or None if that fails or is put off.

        The replay function returns False if the graph does not fit the current batch, and the caller must
        then run the step eagerly. A step with draft tokens is not captured, and its function always returns
        False. Capture is put off while the batch is too large for one attention call. The eager run before
        the capture creates the cached constants and loads the kernels, which must not happen in a capture.
        """
        with HostTraffic() as traffic:
            metadata = step()
        # With draft tokens, the boundaries between sequences change from step to step, so no graph fits.
        if metadata and not metadata.is_decode:
            return lambda: False
        if traffic.names:
            self.stop(f"an operator waits for the NPU in {traffic}")
            return None
        if metadata and not metadata.is_one_call():
            return None
        graph = self._capture(step)
        if graph is None:
            return None

        def replay() -> bool:
            if metadata:
                if not metadata.is_one_call():
                    return False
                # The attention operator takes its lengths from the host, and the capture froze them.
                graph.update(
                    cpu_update_input=[{"actual_seq_kvlen": extents(metadata.batch).lengths.tolist()}]
                )
            graph.replay()
            return True

        return replay

    def _capture(self, step: StepFunction) -> Any:
        """Capture `step` and return the graph. If that fails, stop all further captures and return None."""
        runtime = self._runtime
        graph, stream = runtime.NPUGraph(), runtime.current_stream()
        try:
            with (
                self._accelerator.copy_lock,
                runtime.graph(
                    graph, pool=self._pool, auto_dispatch_capture=True, capture_error_mode="thread_local"
                ),
            ):
                step()
        except RuntimeError as error:
            # If ending the capture fails, torch_npu leaves its stream current and its dispatch mode active.
            runtime.set_stream(stream)
            mode = graph.graph_dispatch_mode
            if id(mode) == id(_get_current_dispatch_mode()):
                mode.__exit__(None, None, None)
            self.stop(f"a capture failed with {error!r:.300}")
            return None
        self._captured.append(graph)
        return graph
