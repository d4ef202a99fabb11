"""Decode steps as NPU graphs. Whatever cannot be one runs eagerly."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode

from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.ascend.metadata import StepMetadata
from daybreak_engine.backends.graphs import GraphCapturer, HostTraffic
from daybreak_engine.backends.paging import extents

# Runs a step, and gives its plan if any operator needed one.
Step = Callable[[], StepMetadata | None]


class NpuGraphs(GraphCapturer):
    """All graphs share one pool of memory, as they run one at a time and keep nothing in it."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._runtime = accelerator, accelerator.runtime
        self._pool = self._runtime.graph_pool_handle()
        self._captured: list[Any] = []  # Kept, as a pool that has lost its last graph cannot be used again.

    def capture_graph(self, step: Step) -> Callable[[], None]:
        replay: Callable[[], bool] | None = None

        def run() -> None:
            nonlocal replay
            if replay is None and not self.eager_cause:
                replay = self._run_and_capture(step)
            elif replay is None or not replay():
                step()

        run()
        return run

    def _run_and_capture(self, step: Step) -> Callable[[], bool] | None:
        """The eager run also makes the constants, and loads the kernels, which a capture must not do."""
        with HostTraffic() as traffic:
            metadata = step()
        if (
            metadata and not metadata.is_decode
        ):  # Guesses move the bounds between sequences from step to step.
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

    def _capture(self, step: Step) -> Any:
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
            # If ending the capture fails, torch_npu leaves its stream and its dispatch mode in force.
            runtime.set_stream(stream)
            mode = graph.graph_dispatch_mode
            if id(mode) == id(_get_current_dispatch_mode()):
                mode.__exit__(None, None, None)
            self.stop(f"a capture failed with {error!r:.300}")
            return None
        self._captured.append(graph)
        return graph
