"""What the backends that capture decode steps as graphs have in common."""

import copy
import logging
from typing import Any, Self

from torch import Tensor
from torch.overrides import TorchFunctionMode

from daybreak_engine.backends.reference import Backend

log = logging.getLogger(__name__)

# Each moves values between a tensor and Python, and a graph would freeze them.
HOST_TRAFFIC = frozenset(
    {"item", "tolist", "numpy", "cpu", "nonzero", "new_tensor"}
    | {"__bool__", "__int__", "__index__", "__float__"}
)


class HostTraffic(TorchFunctionMode):
    """Notes the calls by which an operator waits for the device."""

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
    eager_cause: str | None = None  # Once there is one, nothing more is captured.

    def stop(self, cause: str) -> None:
        self.eager_cause = cause
        log.warning("Decode steps that have no graph yet run eagerly, which is slower, because %s", cause)


class GraphBackend(Backend):
    _graphs: GraphCapturer | None

    @property
    def fallbacks(self) -> list[str]:
        cause = self._graphs and self._graphs.eager_cause
        return [*super().fallbacks, *([f"capture_graph ({cause})"] if cause else [])]

    def __copy__(self) -> Self:
        """The probe runs each case on a copy. What stops that one's graphs must not stop the model's."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _graphs=copy.copy(self._graphs))
        return twin
