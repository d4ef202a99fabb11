"""Holds the base classes and the sync detector that CUDA graph and NPU graph capture share."""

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
    """Detects host-device syncs, such as `Tensor.item`, in the code that runs inside this context manager.

    `names` collects the methods of `HOST_TRAFFIC` that were called, on a tensor of any device. The calls
    still run, and other kinds of sync go unnoticed. A step that syncs cannot be captured as a graph.
    """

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
    """Records whether graph capture is disabled, and why. CUDA and NPU subclasses do the capturing."""

    eager_cause: str | None = None  # Why capture was disabled. Once this is set, nothing more is captured.

    def stop(self, cause: str) -> None:
        """Disable the capture of new graphs, and log `cause`. Graphs captured earlier stay in use."""
        self.eager_cause = cause
        log.warning("Decode steps that have no graph yet run eagerly, which is slower, because %s", cause)


class GraphBackend(Backend):
    """Serves as the base class of the GPU and NPU backends, which capture decode steps as graphs.

    If graph capture has been disabled, `fallbacks` lists "capture_graph" with the cause.
    """

    _graphs: GraphCapturer | None

    @property
    def fallbacks(self) -> list[str]:
        cause = self._graphs and self._graphs.eager_cause
        return [*super().fallbacks, *([f"capture_graph ({cause})"] if cause else [])]

    def __copy__(self) -> Self:
        """Return a shallow copy of the backend that has a separate `GraphCapturer`.

        The start-up self-test (`daybreak_engine.probe`) runs each test case on a copy. A capture that fails
        in a test case must not disable graph capture for the real model.
        """
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _graphs=copy.copy(self._graphs))
        return clone
