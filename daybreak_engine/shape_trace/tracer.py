"""Implements a backend that records each operator call and returns zeros.

The reference backend runs once for each operator and set of argument shapes, to find the result's shape. A
new operator therefore needs no code here, unless it multiplies by a weight matrix.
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
from daybreak_engine.backends.sampling_inputs import SamplingBatch, SamplingState, VocabShard
from daybreak_engine.distributed.collectives import GroupCoordinator
from daybreak_engine.shape_trace.work import RULES, CacheTensors, Work, work_of


def zeros(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor of zeros that takes no physical memory until it is written."""
    *rest, width = shape
    return torch.from_numpy(np.zeros((*rest, max(width, 1) * dtype.itemsize), np.uint8)).view(dtype)[
        ..., :width
    ]


class ShapeTracer(Backend):
    """Acts as a backend whose operators return zeros, and records the cost of every operator call.

    `peak_bytes` tracks the peak total size of the operators' results that are alive at once. Tensors that the
    model creates with plain torch calls are not counted.
    """

    def __init__(self, page_tokens: int) -> None:
        super().__init__(torch.device("cpu"))
        self._reference = Backend(self.device)
        self.page_tokens = self._reference.page_tokens = page_tokens
        self.states = CacheTensors((), (), page_tokens)
        self.work: Counter[Work] = Counter()  # The call counts. The caller replaces this for each layer.
        # For each operator, one call per set of shapes, as a function that repeats it on another backend.
        self.calls: defaultdict[str, list[Callable[[Any], Any]]] = defaultdict(list)
        self.peak_bytes = 0
        self._live: dict[int, int] = {}  # The sizes of the results that are still in use, by address.
        self._known: dict[Hashable, tuple[Work, Any]] = {}  # Work and result, by operator and shapes.
        for name in {*OPERATORS, *RULES}:
            setattr(self, name, partial(self._call, name))
        for name in FUSIONS:
            setattr(self, name, partial(self._fusion, name))

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        """Return a stub for an operator that no backend defines. The stub returns its first argument.

        The stub records the operator's name, so that `daybreak inspect` can report it as missing.
        """
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(x: Tensor, *_: Any, **__: Any) -> Tensor:
            self.calls.setdefault(name, [])
            return x

        return missing

    def _fusion(self, name: str, *arguments: Any, **named: Any) -> Any:
        """Record that a fused operator was called, and trace the operators that it is made of."""
        self.calls.setdefault(name, [])
        return getattr(Backend, name)(self, *arguments, **named)

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        """Count one call of the operator `name`, and return zeros in the shape of its result."""
        if named:
            arguments = _signature(name).bind(self, *arguments, **named).args[1:]
        key = name, _shape_key(arguments)
        if key not in self._known:
            result = self._result(name, arguments)
            self._known[key] = work_of(name, arguments, result, self.states), result
            self.calls[name].append(methodcaller(name, *self._untracked(arguments)))
        work, result = self._known[key]
        self.work[work] += 1
        return (
            tuple(map(self._allocate_like, result))
            if isinstance(result, tuple)
            else self._allocate_like(result)
        )

    def _result(self, name: str, arguments: Sequence[Any]) -> Any:
        """Return a value with the shape that the operator `name` would return for `arguments`.

        The shape usually comes from running the plain torch implementation. That cannot be done for matmuls,
        whose weights have no values here, so their shapes are computed directly.
        """
        if name == "linear":
            return zeros((len(arguments[0]), arguments[1].count * arguments[1].outputs))
        if name == "fused_experts":
            return zeros((len(arguments[0]), arguments[4].outputs))
        return getattr(self._reference, name)(*arguments)

    def _allocate_like(self, result: Tensor | None) -> Tensor | None:
        """Return new zeros shaped like `result`, which count towards `peak_bytes` until they are freed."""
        if result is None:
            return None
        x = zeros(result.shape, result.dtype)
        storage = x.untyped_storage()
        self._live[storage.data_ptr()] = x.nbytes
        weakref.finalize(storage, self._live.pop, storage.data_ptr())
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        return x

    def _untracked(self, value: Any) -> Any:
        """Return `value` with its live activations replaced by untracked zeros, for storing in `calls`.

        Storing an activation itself would keep it alive, and add its size to every later peak.
        """
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._live:
            return zeros(value.shape, value.dtype)
        if isinstance(value, IndexerInputs):
            return IndexerInputs(*map(self._untracked, vars(value).values()))
        return type(value)(map(self._untracked, value)) if type(value) in (list, tuple) else value


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(Backend, name))


def _shape_key(value: Any) -> Hashable:
    """Return a hashable key for an argument, in which tensors are reduced to their shapes and dtypes."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, IndexerInputs | Int8Pages):
        return _shape_key(list(vars(value).values()))
    if isinstance(value, list | tuple):
        return tuple(map(_shape_key, value))
    return None if isinstance(value, ForwardBatch | SamplingBatch | SamplingState | VocabShard) else value


@dataclass(frozen=True, kw_only=True)
class TracedGroup(GroupCoordinator):
    """Stands in for a process group during tracing. Its collectives do not communicate.

    All-gather, all-reduce and `all_to_all` return a result of the right shape, and record in `tracer` the
    bytes that one rank would send with a ring algorithm. `send`, `receive` and `start_all_to_all` are not
    supported.
    """

    tracer: ShapeTracer

    def all_gather(self, x: Tensor) -> Tensor:
        self._count_link_bytes("all_gather", x.nbytes * (self.size - 1))
        return x.expand(self.size, *x.shape)

    def all_reduce(self, *xs: Tensor) -> Tensor:
        x = torch.cat(xs, dim=1)
        self._count_link_bytes("all_reduce", 2 * x.nbytes * (self.size - 1) / self.size)
        return x

    def all_to_all(self, x: Tensor) -> Tensor:
        self._count_link_bytes("all_to_all", x.nbytes * (self.size - 1) / self.size)
        return x

    def _count_link_bytes(self, name: str, size: float) -> None:
        self.tracer.work[Work(name, link_bytes=size)] += 1
