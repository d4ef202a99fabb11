"""Recording a step's native calls, so that it can run again in one call without Python."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backends.cpu import _native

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


def record(machine: _native.Machine, step: Callable[[], None]) -> Callable[[], None]:
    tape, strays = _native.Tape(), _StrayOperations()
    machine.record(tape)
    try:
        with strays:
            step()
    finally:
        machine.record(None)
    if strays.names:
        _warn_once(", ".join(sorted(strays.names)))
        return step
    return partial(machine.replay, tape)


@cache
def _warn_once(operations: str) -> None:
    log.warning("Decode steps run eagerly, which is slower, because the model calls %s", operations)
