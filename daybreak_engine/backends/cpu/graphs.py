"""Recording a step's native calls, so that it can run again without Python."""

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


class _StrayOperations(TorchDispatchMode):
    """Notes each torch operation that is more than a view, as a replay would skip it."""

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
    """Tapes of native calls, with any torch code that the step declares between them."""

    def __init__(self, machine: _native.Machine, arena: Arena) -> None:
        self._machine, self._arena = machine, arena
        self._parts: list[Callable[[], object]] = []

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self._start_native_graph()
        try:
            with _StrayOperations() as strays:
                step()
        finally:
            self._machine.capture(None)
        if strays.names:
            _warn_once(", ".join(sorted(strays.names)))
            return step
        return self._replay

    def in_torch(self, compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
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
