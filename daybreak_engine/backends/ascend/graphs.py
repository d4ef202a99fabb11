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

        The eager run creates the cached constants and loads the kernels, which must not happen in a capture.
        A graph holds one attention call per layer, so whenever the batch is too large for one call, the
        returned function runs the step eagerly. It always does if the step has draft tokens. A host-device
        sync in the step, or a failed capture, disables all later captures.
        """

        def run_eagerly() -> None:
            step()

        with HostTraffic() as traffic:
            metadata = step()
        # With draft tokens, the boundaries between sequences change from step to step, so no graph fits.
        if self.eager_cause or (metadata and not (metadata.is_decode and metadata.is_one_call())):
            return run_eagerly
        if traffic.names:
            self.stop(f"an operator waits for the NPU in {traffic}")
            return run_eagerly
        if (graph := self._capture(step)) is None:
            return run_eagerly

        def replay() -> None:
            if metadata is None:
                graph.replay()
            elif metadata.is_one_call():
                self._replay_with_lengths(graph, extents(metadata.batch).lengths.tolist())
            else:
                step()

        return replay

    def _replay_with_lengths(self, graph: Any, lengths: list[int]) -> None:
        """Replay `graph` with new context lengths, which the attention operator takes from the host.

        torch_npu rewrites the graph's attention calls on a stream of its own, and each call waits until it
        has been rewritten. So the replay is launched first, and its early layers overlap the later ones'
        updates.
        """
        # The previous step may still be running this graph, and must keep its own lengths.
        graph.graph_dispatch_mode.update_stream.wait_stream(self._runtime.current_stream())
        graph.replay()
        graph.update(cpu_update_input=[{"actual_seq_kvlen": lengths}])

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
