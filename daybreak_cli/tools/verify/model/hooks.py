"""Listening to a model's calls of its backend. The weights in a call say where in the model it is.

So it needs nothing of any family. It also follows which operators each tensor has come through.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from daybreak_cli.tools.verify.model.golden import layer_of
from daybreak_cli.tools.verify.model.tolerances import EXPERTS_FACTOR, Tolerances
from daybreak_core.architectures.layers import Routing
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.backends.reference import FUSIONS, OPERATORS, Backend, IndexerInputs
from daybreak_engine.layers.parameters import Matrix, Parameter
from daybreak_engine.weights.loader import LoadedModel

VISION = "the vision encoder"  # The phase in which an image is encoded.
NORMS = ("rms_norm", "layer_norm")
# These give nothing, and change the argument of this name.
IN_PLACE = {"apply_rotary_emb": "x", "put_rows": "x", "copy": "out"}

Arguments = dict[str, Any]
Operator = Callable[..., Any]


class Call(NamedTuple):
    number: int
    operator: str
    tolerance: float


@dataclass(frozen=True)
class Trail:
    """The calls that a tensor has come through since it last had the reference's values."""

    calls: frozenset[Call] = frozenset()

    def __or__(self, other: "Trail") -> "Trail":
        return Trail(self.calls | other.calls)

    @property
    def tolerance(self) -> float:
        """Independent errors add in squares."""
        return math.hypot(*(call.tolerance for call in self.calls))

    @property
    def operators(self) -> list[str]:
        return [name for name, _ in itertools.groupby(call.operator for call in sorted(self.calls))]


@dataclass(frozen=True)
class Point:
    name: str
    values: Tensor
    trail: Trail
    columns: range | None = None  # If these are only some of the module's outputs.
    # For each row, the length that a matmul gives inputs of that length. Its rounding goes by this.
    usual_lengths: Tensor | None = None


@dataclass(frozen=True)
class Routed:
    """A call of `select_experts`."""

    logits: Tensor
    routing: Routing
    bias: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    trail: Trail


class ForwardHook:
    """A subclass overrides what it wants to hear. It may overwrite the values, and the model goes on."""

    def __init__(self) -> None:
        self.phase, self.rows = "", slice(None)
        self.layer: int | None = None
        self._trails, self.last_trail = WeakIdKeyDictionary(), Trail()
        self._numbers, self._is_inside = itertools.count(), False
        self._routed: Routed | None = None
        self._gains: dict[int, Tensor] = {}

    def on_point(self, point: Point) -> bool:
        """Returns whether it has put the reference's values there."""
        return False

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        """Among large values, a wrong one changes no bit of a norm's output."""

    def on_routing(self, name: str, routed: Routed) -> bool:
        """Returns whether it has put the reference's choices and shares there."""
        return False

    def on_topk_indices(
        self, name: str, index: IndexerInputs, batch: ForwardBatch, topk_indices: Tensor, trail: Trail
    ) -> bool:
        """Returns whether it has changed the selection."""
        return False

    @contextlib.contextmanager
    def attached(self, loaded: LoadedModel) -> Iterator[None]:
        self.ops, self._tolerances = loaded.ops, Tolerances.of(loaded)
        self._weights = {id(parameter.value): (parameter, plan) for parameter, plan in loaded.weights}
        names, own = (*OPERATORS, *FUSIONS), vars(self.ops)
        before = {name: own[name] for name in names if name in own}  # Those that failed their probe.
        for name in names:
            signature = inspect.signature(getattr(Backend, name))
            own[name] = partial(self._intercept, name, getattr(self.ops, name), signature)
        try:
            yield
        finally:
            for name in names:
                del own[name]
            own.update(before)

    def trail_of(self, x: Tensor) -> Trail:
        """What torch itself has made, such as by joining tensors, is taken to come from the last result."""
        trail: Trail = self._trails.get(x.untyped_storage(), self.last_trail)  # type: ignore[no-untyped-call]
        return trail

    def parameter_in(self, arguments: Arguments) -> Parameter | None:
        return next((self._weights[id(x)][0] for x in arguments.values() if id(x) in self._weights), None)

    def _intercept(
        self, name: str, operator: Operator, signature: inspect.Signature, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:  # An operator that is made of others.
            return operator(*args, **kwargs)
        bound = signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        arguments = {key: value for key, value in bound.arguments.items() if key != "self"}
        self._is_inside = True
        try:
            return self.call(name, lambda given: operator(*given.values()), arguments)
        finally:
            self._is_inside = False

    def call(self, name: str, operator: Operator, arguments: Arguments) -> Any:
        parameter = self.parameter_in(arguments)
        if parameter:
            self.layer = layer_of(parameter.sources[0].name)
            if "eps" in arguments:
                norm = NORMS[arguments["bias"] is not None] if name == "fused_add_norm" else name
                self.on_epsilon(f"{module_of(parameter)}.epsilon", arguments["eps"], norm)
        if name == "fused_add_norm":
            return self._fused_add_norm(operator, arguments, parameter)
        if name in NORMS and parameter:
            module = module_of(parameter)
            trail = self._input(f"{module}.input", x := arguments["x"])
            trail |= self._step(name, self._tolerances.norm(x.shape[-1]))
            return self._output(f"{module}.output", operator(arguments), trail)
        if name == "linear" and isinstance(parameter, Matrix):
            return self._linear(operator, arguments, parameter)
        if name == "fused_experts":
            return self._fused_experts(operator, arguments)
        if name == "indexed_attention":
            return self._indexed_attention(operator, arguments)
        result, trail = operator(arguments), self._joined(*arguments.values()) | self._step(name)
        if name == "select_experts":
            self._routed = Routed(*arguments.values(), *result, trail)  # type: ignore[call-arg]
        self._mark(arguments[IN_PLACE[name]] if name in IN_PLACE else result, trail)
        return result

    def _fused_add_norm(self, operator: Operator, arguments: Arguments, norm: Parameter | None) -> Any:
        total, normed = operator(arguments)
        self._mark(total, self._joined(arguments["x"], arguments["y"]) | self._step("add"))
        module = module_of(norm) if norm else ""
        if not (trail := self._input(f"{module}.input", total)).calls:
            total, normed = operator(arguments | {"x": total, "y": torch.zeros_like(total)})
            self._mark(total, trail)
        trail |= self._step(NORMS[arguments["bias"] is not None], self._tolerances.norm(total.shape[1]))
        return total, self._output(f"{module}.output", normed, trail)

    def _linear(self, operator: Operator, arguments: Arguments, matrix: Matrix) -> Any:
        x, sources, plan = arguments["x"], matrix.sources, self._weights[id(matrix.value)][1]
        step = self._step("linear", self._tolerances.matrix(matrix, plan))
        if x.ndim > 2 or any(source.transposed or source.columns for source in sources):
            result = operator(arguments)  # The checkpoint has no module that does this.
            self._mark(result, self.trail_of(x) | step)
            return result
        modules = [source.name.removesuffix(".weight") for source in sources]
        input_trails = [self._input(f"{module}.input", x) for module in modules]
        trail = next((each for each in input_trails if not each.calls), self.trail_of(x)) | step
        result, widths = operator(arguments), [source.matrix_shape[0] for source in sources]
        if id(matrix) not in self._gains:
            noise = torch.randn(4, x.shape[1], generator=torch.Generator().manual_seed(0)).to(x.device)
            products = operator(arguments | {"x": noise, "bias": None}).split(widths, dim=1)
            self._gains[id(matrix)] = torch.stack([part.norm() for part in products]) / noise.norm()
        parts = zip(modules, sources, result.split(widths, dim=1), self._gains[id(matrix)], strict=True)
        replaced = [
            self.on_point(Point(f"{module}.output", part, trail, source.rows, gain * x.norm(dim=1)))
            for module, source, part, gain in parts
        ]
        self._mark(result, Trail() if all(replaced) else trail)
        return result

    def _fused_experts(self, operator: Operator, arguments: Arguments) -> Any:
        name, weights = f"layers.{self.layer}.experts", (arguments["gate_up"], arguments["down"])
        trail = self._input(f"{name}.input", arguments["x"])
        if self._routed and not self.on_routing(name, self._routed):
            trail |= self._routed.trail
        limits = [self._tolerances.matrix(*self._weights[id(each)]) for each in weights]  # type: ignore[arg-type]
        trail |= self._step("fused_experts", EXPERTS_FACTOR * max(limits))
        return self._output(f"{name}.output", operator(arguments), trail)

    def _indexed_attention(self, operator: Operator, arguments: Arguments) -> Any:
        mixed, topk_indices = operator(arguments)
        index, *parts, batch, scale = arguments.values()
        trail = self._joined(index.queries, index.head_weights) | self._step("indexer_topk")
        if self.on_topk_indices(f"layers.{self.layer}.selection", index, batch, topk_indices, trail):
            mixed = self.ops.latent_attention(*parts, batch, topk_indices, scale)  # type: ignore[call-arg]
        self._mark(mixed, self._joined(*parts) | self._step("latent_attention"))
        return mixed, topk_indices

    def _input(self, name: str, x: Tensor) -> Trail:
        if not self.on_point(Point(name, x, trail := self.trail_of(x))):
            return trail
        if x.nbytes == x.untyped_storage().nbytes():
            self._mark(x, Trail())
        return Trail()

    def _output(self, name: str, x: Tensor, trail: Trail) -> Tensor:
        self._mark(x, Trail() if self.on_point(Point(name, x, trail)) else trail)
        return x

    def _step(self, operator: str, tolerance: float | None = None) -> Trail:
        call = Call(next(self._numbers), operator, tolerance or self._tolerances.operator(operator))
        return Trail(frozenset([call]))

    def _joined(self, *values: Any) -> Trail:
        trail = Trail()
        for x in _tensors(values):
            trail |= self._trails.get(x.untyped_storage(), Trail())  # type: ignore[no-untyped-call]
        return trail

    def _mark(self, result: Any, trail: Trail) -> None:
        for x in _tensors(result):
            self._trails[x.untyped_storage()] = self.last_trail = trail


def module_of(parameter: Parameter) -> str:
    return parameter.sources[0].name.removesuffix(".weight")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
