"""What each backend implements, found out without its device or its library."""

import ast
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from daybreak_core.settings import BackendName
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends import triton
from daybreak_engine.backends.ascend.backend import NATIVE, AscendBackend
from daybreak_engine.backends.cpu.backend import CpuBackend
from daybreak_engine.backends.reference import FUSIONS, Backend, PackedMatrices
from daybreak_engine.numerics import Numerics
from quant.schemes import ZERO_POINTS

ASCEND_TENSOR_CODE = ("causal_conv1d", "delta_rule", "pool_and_cache")  # torch_npu has no kernel for them.


@dataclass(frozen=True)
class Traits:
    name: str
    own: frozenset[str]  # The methods that it overrides.
    left_to_torch: tuple[str, ...]  # Operators whose reference is as fast as a kernel would be.
    page_tokens: int
    format_extras: tuple[str, ...]
    largest_state: int | None

    @classmethod
    def of(cls, backend: type[Backend], left_to_torch: tuple[str, ...] = ()) -> "Traits":
        own = frozenset(name for name, member in vars(backend).items() if callable(member))
        limits = backend.page_tokens, backend.format_extras, backend.largest_state
        return cls(backend.name, own, left_to_torch, *limits)


@cache
def traits_of(name: BackendName) -> Traits:
    if name == "triton":
        return _read_triton()
    return Traits.of(AscendBackend, NATIVE) if name == "ascend" else Traits.of(CpuBackend)


def _read_triton() -> Traits:
    """From its source, since importing it takes Triton."""
    body = ast.parse(Path(triton.__file__).with_name("backend.py").read_bytes()).body
    (backend,) = (node for node in body if isinstance(node, ast.ClassDef))
    constants = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    methods = (node for node in backend.body if isinstance(node, ast.FunctionDef))
    return replace(
        Traits.of(Backend, ast.literal_eval(constants["LEFT_TO_TORCH"])),
        name="triton",
        own=frozenset(node.name for node in methods if not node.decorator_list),
        format_extras=(ZERO_POINTS,),
    )


@dataclass(frozen=True)
class Coverage:
    kind: Literal["fused", "reference", "missing"]
    note: str = ""
    slow: bool = False  # A worker would report it as a fallback.


def coverage(
    traits: Traits, numerics: Numerics, operator: str, calls: Iterable[Callable[[Any], Any]]
) -> Coverage:
    """Each of `calls` makes one of the model's calls of the operator on a backend."""
    if operator in traits.own:
        if traits.name != "ascend":
            return Coverage("fused")
        if causes := sorted(set(filter(None, (_ascend_obstacle(numerics, call) for call in calls)))):
            return Coverage("reference", ", ".join(causes), slow=True)
        return Coverage("fused", "tensor code" if operator in ASCEND_TENSOR_CODE else "")
    if not hasattr(Backend, operator):
        return Coverage("missing")
    if operator in FUSIONS:
        return Coverage("reference", "by its parts")
    if operator in traits.left_to_torch:
        return Coverage("reference", "as fast")
    return Coverage("reference", slow=True)


class _Stopped(Exception):
    """With the cause of a fallback, if there was one."""


class _NoComputing(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise _Stopped("")
        return func(*args, **(kwargs or {}))


class _DryAscend(AscendBackend):
    accelerator: Accelerator | None = None

    def __init__(self) -> None:
        self.device, self._metadata, self._rotary_tables = torch.device("cpu"), None, {}

    def fall_back(self, operator: str, cause: str) -> None:
        raise _Stopped(cause)

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """A matrix meets its limits when it is bound."""
        stack = {"values": x.as_strided((weight.experts or weight.count, 0), (0, 0))}
        return self.bind(PackedMatrices(stack, weight.format, weight.outputs, weight.inputs))


def _ascend_obstacle(numerics: Numerics, call: Callable[[Any], Any]) -> str:
    """An operator checks its limits first, so it need only run until it would compute or call torch_npu."""
    ops = _DryAscend()
    ops.prepare(numerics)
    try:
        with contextlib.suppress(AttributeError, KeyError), _NoComputing():  # type: ignore[no-untyped-call]
            call(ops)
    except _Stopped as stop:
        return str(stop)
    return ""
