"""Holds what the GPU and NPU backends share for capturing decode steps as graphs."""

import copy
import logging
from typing import Any, Self

from torch import Tensor
from torch.overrides import TorchFunctionMode

from daybreak_engine.backends.reference import Backend

log = logging.getLogger(__name__)

# Tensor methods that move values between the device and Python. A captured graph would freeze those values.
HOST_TRAFFIC = frozenset(
    {"item", "tolist", "numpy", "cpu", "nonzero", "new_tensor"}
    | {"__bool__", "__int__", "__index__", "__float__"}
)


class HostTraffic(TorchFunctionMode):
    """Records the calls of tensor methods that force a host-device sync, which rules out graph capture."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in HOST_TRAFFIC and isinstance(args[0], Tensor):
            self.names.add(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))

    def __str__(self) -> str:
        return ", ".join(sorted(self.names))


class GraphCapturer:
    """Tracks whether graph capture has been given up. Each device's subclass does the capturing."""

    eager_cause: str | None = None  # Why capture was given up. Once this is set, nothing more is captured.

    def stop(self, cause: str) -> None:
        """Give up capturing new graphs, and log `cause`. Graphs that were already captured stay in use."""
        self.eager_cause = cause
        log.warning("Decode steps that have no graph yet run eagerly, which is slower, because %s", cause)


class GraphBackend(Backend):
    """Extends `Backend` for devices that capture graphs, and reports a failed capture as a fallback."""

    _graphs: GraphCapturer | None

    @property
    def fallbacks(self) -> list[str]:
        cause = self._graphs and self._graphs.eager_cause
        return [*super().fallbacks, *([f"capture_graph ({cause})"] if cause else [])]

    def __copy__(self) -> Self:
        """Return a shallow copy with a graph capturer of its own.

        The operator probe runs each case on a copy. A failed capture there must not turn off the model's
        graphs.
        """
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _graphs=copy.copy(self._graphs))
        return clone
