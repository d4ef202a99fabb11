"""Records a decode step's C++ kernel calls and replays them without Python, like a CUDA graph for the CPU."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from daybreak_engine.backends.cpu import _native
from daybreak_engine.backends.cpu.arena import Arena, borrow

log = logging.getLogger(__name__)


class _TorchOpDetector(TorchDispatchMode):
    """Records the names of the torch operations, other than views, that run while a CPU graph is captured.

    A CPU graph replays only C++ kernel calls, so a step that runs such an operation must stay eager.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.names.add(str(func))
        return func(*args, **(kwargs or {}))


class CapturedGraph:
    """Records one decode step on the CPU, so that the step can be replayed without running the model's code.

    The recording alternates between native graphs (lists of C++ kernel calls) and the torch functions, such
    as collectives, that the step runs through `in_torch`.
    """

    def __init__(self, machine: _native.Machine, arena: Arena) -> None:
        self._machine, self._arena = machine, arena
        self._parts: list[Callable[[], object]] = []

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` once while capturing it, and return a function that replays it.

        If the step runs a torch operation other than a view outside `in_torch`, return `step` itself, and log
        a warning the first time that those operations are seen.
        """
        self._start_native_graph()
        try:
            with _TorchOpDetector() as torch_ops:
                step()
        finally:
            self._machine.capture(None)
        if torch_ops.names:
            _warn_once(", ".join(sorted(torch_ops.names)))
            return step
        return self._replay

    def in_torch(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `compute(*inputs)`, and record the call so that each replay repeats it at this point.

        The kernel calls that follow are recorded in a new native graph. The result is copied into an arena
        buffer, so that those calls find it at a fixed address.
        """
        with _disable_current_modes():
            result = compute(*inputs)
            out = self._arena.empty(result.shape[0], result.shape[1], result.numpy().dtype).copy_(result)
            target, *sources = map(borrow, (out, *inputs))
        self._parts.append(lambda: target.copy_(compute(*sources)))
        self._start_native_graph()
        return out

    def _start_native_graph(self) -> None:
        self._machine.capture(graph := _native.Graph())
        self._parts.append(partial(self._machine.replay, graph))

    def _replay(self) -> None:
        for part in self._parts:
            part()


@cache
def _warn_once(operations: str) -> None:
    log.warning("Decode steps run eagerly, which is slower, because the model calls %s", operations)
