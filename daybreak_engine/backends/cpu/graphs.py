"""Captures a step's native calls and replays them without Python, like a CUDA graph for the CPU."""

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
    """Collects the names of the non-view torch operations that run, since a replay would skip them."""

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
    """Captures one step as native graphs, separated by the torch code that it runs through `in_torch`."""

    def __init__(self, machine: _native.Machine, arena: Arena) -> None:
        self._machine, self._arena = machine, arena
        self._parts: list[Callable[[], object]] = []

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` once while capturing it, and return a function that replays it.

        If the step runs a torch operation outside `in_torch`, log a warning and return `step` itself.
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
        """Run `compute(*inputs)`, add that call to the capture, and start a new native graph after it.

        The result is copied into the arena, so that later native calls find it at a fixed address.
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
