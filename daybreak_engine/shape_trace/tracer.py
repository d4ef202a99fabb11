"""A backend that notes each call, and answers with zeros.

The reference runs once for each operator and shape, to give the result's shape. So a new operator needs
no code here, unless it multiplies by a matrix.
"""

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch, Int8Pages
from daybreak_engine.backends.reference import FUSIONS, OPERATORS, Backend, IndexerInputs
from daybreak_engine.distributed.collectives import GroupCoordinator
from daybreak_engine.shape_trace.work import RULES, States, Work, work_of


def zeros(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """They take no memory until they are written."""
    *rest, width = shape
    return torch.from_numpy(np.zeros((*rest, max(width, 1) * dtype.itemsize), np.uint8)).view(dtype)[
        ..., :width
    ]


class Tracer(Backend):
    def __init__(self, page_tokens: int) -> None:
        super().__init__(torch.device("cpu"))
        self._reference = Backend(self.device)
        self.page_tokens = self._reference.page_tokens = page_tokens
        self.states = States((), (), page_tokens)
        self.work: Counter[Work] = Counter()  # Where calls are counted. The caller swaps it between layers.
        # By operator, one call of each shape, to be made again on another backend.
        self.calls: defaultdict[str, list[Callable[[Any], Any]]] = defaultdict(list)
        self.peak_bytes = 0
        self._live: dict[int, int] = {}  # The sizes of the results that are still in use, by address.
        self._known: dict[Hashable, tuple[Work, Any]] = {}
        for name in {*OPERATORS, *RULES}:
            setattr(self, name, partial(self._call, name))
        for name in FUSIONS:
            setattr(self, name, partial(self._fusion, name))

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        """An operator that the reference lacks is taken to give what it is given."""
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(x: Tensor, *_: Any, **__: Any) -> Tensor:
            self.calls.setdefault(name, [])
            return x

        return missing

    def _fusion(self, name: str, *arguments: Any, **named: Any) -> Any:
        self.calls.setdefault(name, [])
        return getattr(Backend, name)(self, *arguments, **named)

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        if named:
            arguments = _signature(name).bind(self, *arguments, **named).args[1:]
        key = name, _outline(arguments)
        if key not in self._known:
            result = self._result(name, arguments)
            self._known[key] = work_of(name, arguments, result, self.states), result
            self.calls[name].append(methodcaller(name, *self._stand_in(arguments)))
        work, result = self._known[key]
        self.work[work] += 1
        return tuple(map(self._like, result)) if isinstance(result, tuple) else self._like(result)

    def _result(self, name: str, arguments: Sequence[Any]) -> Any:
        if name == "linear":
            return zeros((len(arguments[0]), arguments[1].count * arguments[1].outputs))
        if name == "fused_experts":
            return zeros((len(arguments[0]), arguments[4].outputs))
        return getattr(self._reference, name)(*arguments)

    def _like(self, result: Tensor | None) -> Tensor | None:
        if result is None:
            return None
        x = zeros(result.shape, result.dtype)
        storage = x.untyped_storage()
        self._live[storage.data_ptr()] = x.nbytes
        weakref.finalize(storage, self._live.pop, storage.data_ptr())
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        return x

    def _stand_in(self, value: Any) -> Any:
        """For keeping, since a result that was kept itself would count towards every later peak."""
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._live:
            return zeros(value.shape, value.dtype)
        if isinstance(value, IndexerInputs):
            return IndexerInputs(*map(self._stand_in, vars(value).values()))
        return type(value)(map(self._stand_in, value)) if type(value) in (list, tuple) else value


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(Backend, name))


def _outline(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, IndexerInputs | Int8Pages):
        return _outline(list(vars(value).values()))
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return None if isinstance(value, ForwardBatch) else value


@dataclass(frozen=True, kw_only=True)
class TracedGroup(GroupCoordinator):
    """Ranks that all hold what this one does. Each collective counts the bytes that a ring would send."""

    tracer: Tracer

    def all_gather(self, x: Tensor) -> Tensor:
        self._count_link_bytes("gather", x.nbytes * (self.size - 1))
        return x.expand(self.size, *x.shape)

    def all_reduce(self, *xs: Tensor) -> Tensor:
        x = torch.cat(xs, dim=1)
        self._count_link_bytes("sum", 2 * x.nbytes * (self.size - 1) / self.size)
        return x

    def all_to_all(self, x: Tensor) -> Tensor:
        self._count_link_bytes("swap", x.nbytes * (self.size - 1) / self.size)
        return x

    def _count_link_bytes(self, name: str, size: float) -> None:
        self.tracer.work[Work(name, link_bytes=size)] += 1
