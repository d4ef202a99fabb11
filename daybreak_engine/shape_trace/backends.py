"""Reports which operators each backend implements, without needing the backend's device or libraries."""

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
from daybreak_engine.staging import Staging
from quant.schemes import ZERO_POINTS

# The Ascend backend writes these in plain tensor operations, because torch_npu has no kernels for them.
ASCEND_TENSOR_CODE = ("causal_conv1d", "delta_rule", "pool_and_cache", "sample")


@dataclass(frozen=True)
class BackendTraits:
    """Describes which operators a backend implements, and its KV page size and other limits.

    `page_tokens`, `format_extras` and `largest_state` are copies of the `Backend` attributes of those names.
    """

    name: str
    overrides: frozenset[str]  # The names of the methods that the backend defines itself.
    left_to_torch: tuple[str, ...]  # Operators whose reference code is as fast as a kernel would be.
    page_tokens: int
    format_extras: tuple[str, ...]
    largest_state: int | None

    @property
    def sampling_passes(self) -> int:
        """Return how often sampling with no filter reads or writes a tensor the size of the logits."""
        return 90 if self.name == "ascend" else 1  # Counted from the tensor code that makes the noise.

    @property
    def sampling_copies(self) -> int:
        """Return how many tensors the size of the logits sampling with every option holds at once."""
        return {"triton": 2, "ascend": 9}.get(self.name, 1)

    @classmethod
    def of(cls, backend: type[Backend], left_to_torch: tuple[str, ...] = ()) -> "BackendTraits":
        """Describe a backend class's operators and limits, without creating an instance.

        `left_to_torch` names the operators that need no kernel, because plain torch code is as fast.
        """
        overrides = frozenset(name for name, member in vars(backend).items() if callable(member))
        limits = backend.page_tokens, backend.format_extras, backend.largest_state
        return cls(backend.name, overrides, left_to_torch, *limits)


@cache
def traits_of(name: BackendName) -> BackendTraits:
    """Return the operators and limits of the named backend.

    Any name other than "triton" and "ascend" gives those of the CPU backend.
    """
    if name == "triton":
        return _read_triton()
    return BackendTraits.of(AscendBackend, NATIVE) if name == "ascend" else BackendTraits.of(CpuBackend)


def _read_triton() -> BackendTraits:
    """Find the Triton backend's operators and limits by parsing its source, as importing it needs Triton."""
    body = ast.parse(Path(triton.__file__).with_name("backend.py").read_bytes()).body
    (backend,) = (node for node in body if isinstance(node, ast.ClassDef))
    constants = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    methods = (node for node in backend.body if isinstance(node, ast.FunctionDef))
    return replace(
        BackendTraits.of(Backend, ast.literal_eval(constants["LEFT_TO_TORCH"])),
        name="triton",
        overrides=frozenset(node.name for node in methods if not node.decorator_list),
        format_extras=(ZERO_POINTS,),
    )


@dataclass(frozen=True)
class Coverage:
    """Says how one backend runs one operator. The fields are keys in `daybreak inspect --json`.

    `kind` is "fused" if the backend has its own implementation for this model's shapes, "reference" if it
    uses the plain torch code, and "missing" if not even the reference backend defines the operator. `note`
    qualifies that, for example with the backend limit that the model exceeds.
    """

    kind: Literal["fused", "reference", "missing"]
    note: str = ""
    slow: bool = False  # True if a worker would report the operator as a fallback.


def coverage(
    traits: BackendTraits, numerics: Numerics, operator: str, calls: Iterable[Callable[[Any], Any]]
) -> Coverage:
    """Return how the backend that `traits` describes would run a model's calls of `operator`.

    Each of `calls` is a function that repeats one of the model's calls of the operator on a given backend.
    They are used only for Ascend, whose kernels support only some shapes and dtypes. There, one unsupported
    call is enough to make the result "reference".
    """
    if operator in traits.overrides:
        if traits.name != "ascend":
            return Coverage("fused")
        if causes := sorted(set(filter(None, (_ascend_fallback_cause(numerics, call) for call in calls)))):
            return Coverage("reference", ", ".join(causes), slow=True)
        return Coverage("fused", "tensor code" if operator in ASCEND_TENSOR_CODE else "")
    if not hasattr(Backend, operator):
        return Coverage("missing")
    if operator in FUSIONS:
        return Coverage("reference", "unfused")  # The operators that it is made of are listed separately.
    if operator in traits.left_to_torch:
        return Coverage("reference", "needs no kernel")
    return Coverage("reference", slow=True)


class _DryRunStopped(Exception):
    """Aborts an Ascend operator that is being run without an NPU, once its shape checks have been made.

    The message says why the operator would fall back to plain torch code, and is empty if it would not.
    """


class _StopAtCompute(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Raises `_DryRunStopped` at the first torch operation that computes anything. Views are allowed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise _DryRunStopped("")
        return func(*args, **(kwargs or {}))


class _DryAscend(AscendBackend):
    """Runs the Ascend backend's shape and dtype checks without an NPU, and raises instead of falling back."""

    accelerator: Accelerator | None = None

    def __init__(self) -> None:
        self.device, self._metadata, self._rotary_tables = torch.device("cpu"), None, {}
        self.staging = Staging(self.device)

    def fall_back(self, operator: str, cause: str) -> None:
        raise _DryRunStopped(cause)

    def linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """Raise `_DryRunStopped` with the cause if Ascend's matmuls do not support `weight`.

        The backend makes that check in `bind`, so this passes `bind` an empty matrix of the same description.
        """
        stack = {"values": x.as_strided((weight.experts or weight.count, 0), (0, 0))}
        return self.bind(PackedMatrices(stack, weight.format, weight.outputs, weight.inputs))


def _ascend_fallback_cause(numerics: Numerics, call: Callable[[Any], Any]) -> str:
    """Return why the Ascend backend would fall back to plain torch code for `call`, or "" if it would not.

    `call` repeats one operator call on a given backend. No NPU is needed: each operator checks its limits
    first, and the call is stopped as soon as it would compute or use torch_npu.
    """
    ops = _DryAscend()
    ops.prepare(numerics)
    try:
        with (
            contextlib.suppress(AttributeError, KeyError),
            _StopAtCompute(),  # type: ignore[no-untyped-call]
        ):
            call(ops)
    except _DryRunStopped as stop:
        return str(stop)
    return ""
