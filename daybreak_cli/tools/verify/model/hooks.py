"""Intercepts a model's calls to its backend, so that intermediate tensors can be read or overwritten.

The weights passed to a call identify the module that made the call, so no code here is specific to an
architecture. The hook also tracks which operators each tensor has passed through, which determines how much
error the tensor may have.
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
# The operators that work in place, each with the name of the argument that it changes.
IN_PLACE = {"apply_rotary_emb": "x", "put_rows": "x", "copy": "out"}

Arguments = dict[str, Any]
Operator = Callable[..., Any]


class OperatorCall(NamedTuple):
    """Records one call of a backend operator: its sequence number, its name, and the error it may add."""

    number: int
    operator: str
    tolerance: float


@dataclass(frozen=True)
class OperatorHistory:
    """Holds the operator calls that have contributed rounding error to a tensor.

    A history restarts as empty whenever the tensor is overwritten with the reference implementation's values.
    """

    calls: frozenset[OperatorCall] = frozenset()

    def __or__(self, other: "OperatorHistory") -> "OperatorHistory":
        return OperatorHistory(self.calls | other.calls)

    @property
    def tolerance(self) -> float:
        """The relative error that the tensor may have after these calls.

        It is the root sum of squares of the calls' tolerances, since their errors are independent.
        """
        return math.hypot(*(call.tolerance for call in self.calls))

    @property
    def operators(self) -> list[str]:
        """The operators' names in call order, with consecutive repeats merged."""
        return [name for name, _ in itertools.groupby(call.operator for call in sorted(self.calls))]


@dataclass(frozen=True)
class Point:
    """Holds one named intermediate tensor of a forward step, such as a module's input or output."""

    name: str
    values: Tensor
    history: OperatorHistory
    columns: range | None = None  # Set if the values are only these columns of the module's output.
    # For a matmul's output: the norm that each row would have for a random input of the same norm. Rounding
    # error scales with this, even where the actual output is smaller.
    typical_norms: Tensor | None = None


@dataclass(frozen=True)
class RoutingDecision:
    """Holds the arguments and results of one `select_experts` call."""

    logits: Tensor
    routing: Routing
    bias: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    history: OperatorHistory


class ForwardHook:
    """Intercepts a backend's operators, and passes each intermediate tensor to an `on_*` method.

    A subclass overrides the methods that it needs. They receive the inputs and outputs of norms, linear
    layers and MoE experts. They also receive each MoE router's choices, and the token positions that sparse
    attention selects. A method may overwrite a tensor in place, and the model continues with the new values.

    Before each step, the caller sets the attribute `phase` (prefill, decode or vision), and sets `rows` to
    the slice of token positions that the step computes.
    """

    def __init__(self) -> None:
        self.phase, self.rows = "", slice(None)
        self.layer: int | None = None
        self._histories, self.last_history = WeakIdKeyDictionary(), OperatorHistory()
        self._numbers, self._is_inside = itertools.count(), False
        self._decision: RoutingDecision | None = None
        self._gains: dict[int, Tensor] = {}

    def on_point(self, point: Point) -> bool:
        """Receive one intermediate tensor, which a subclass may record, compare or overwrite in place.

        Return True if the tensor holds the reference implementation's values afterwards, so that its
        accumulated error tolerance restarts from zero.
        """
        return False

    def on_epsilon(self, name: str, epsilon: float, operator: str) -> None:
        """Receive the epsilon that a norm is called with, which a subclass may record or compare.

        The epsilon is reported separately because, with large activations, a wrong one changes no bit of the
        norm's output.
        """

    def on_routing(self, name: str, decision: RoutingDecision) -> bool:
        """Receive an MoE layer's expert ids and weights, which a subclass may record, compare or overwrite.

        Return True if `decision` holds the reference implementation's routing afterwards.
        """
        return False

    def on_topk_indices(
        self,
        name: str,
        index: IndexerInputs,
        batch: ForwardBatch,
        topk_indices: Tensor,
        history: OperatorHistory,
    ) -> bool:
        """Receive the key positions that sparse attention selected, which a subclass may overwrite in place.

        Return True if `topk_indices` was changed, so that the attention is computed again.
        """
        return False

    @contextlib.contextmanager
    def attached(self, loaded: LoadedModel) -> Iterator[None]:
        """Intercept the operators of the loaded model's backend for the duration of the block."""
        self.ops, self._tolerances = loaded.ops, Tolerances.of(loaded)
        self._weights = {id(parameter.value): (parameter, plan) for parameter, plan in loaded.weights}
        names, own = (*OPERATORS, *FUSIONS), vars(self.ops)
        # An operator that failed its start-up probe is already overridden on the instance.
        before = {name: own[name] for name in names if name in own}
        for name in names:
            signature = inspect.signature(getattr(Backend, name))
            own[name] = partial(self._intercept, name, getattr(self.ops, name), signature)
        try:
            yield
        finally:
            for name in names:
                del own[name]
            own.update(before)

    def history_of(self, x: Tensor) -> OperatorHistory:
        """Return the operator calls that have contributed rounding error to `x`.

        A tensor that no backend operator produced, such as a `torch.cat` result, gets the history of the
        latest operator's result.
        """
        history: OperatorHistory = self._histories.get(x.untyped_storage(), self.last_history)  # type: ignore[no-untyped-call]
        return history

    def parameter_in(self, arguments: Arguments) -> Parameter | None:
        """Return the first model parameter whose value is among an operator's arguments, if any."""
        return next((self._weights[id(x)][0] for x in arguments.values() if id(x) in self._weights), None)

    def _intercept(
        self, name: str, operator: Operator, signature: inspect.Signature, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:  # Calls that one operator makes to another are not intercepted.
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
        """Run the intercepted operator `name`, and return its result.

        The tensors of norms, linear layers, experts and the indexer are passed to the `on_*` methods, and
        those of other operators are not. `operator` is the real implementation, and takes `arguments` as one
        dictionary. The call is also added to the result's operator history, which determines the result's
        error tolerance.
        """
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
            history = self._report_input(f"{module}.input", x := arguments["x"])
            history |= self._new_call(name, self._tolerances.norm(x.shape[-1]))
            return self._report_output(f"{module}.output", operator(arguments), history)
        if name == "linear" and isinstance(parameter, Matrix):
            return self._linear(operator, arguments, parameter)
        if name == "fused_experts":
            return self._fused_experts(operator, arguments)
        if name == "indexed_attention":
            return self._indexed_attention(operator, arguments)
        result, history = (
            operator(arguments),
            self._merged_history(*arguments.values()) | self._new_call(name),
        )
        if name == "select_experts":
            self._decision = RoutingDecision(*arguments.values(), *result, history)  # type: ignore[call-arg]
        self._set_history(arguments[IN_PLACE[name]] if name in IN_PLACE else result, history)
        return result

    def _fused_add_norm(self, operator: Operator, arguments: Arguments, norm: Parameter | None) -> Any:
        """Run `fused_add_norm`, and pass both the residual sum and the normalized output to `on_point`.

        If `on_point` overwrites the sum with the reference's values, the norm is computed again from the new
        sum.
        """
        total, normed = operator(arguments)
        self._set_history(total, self._merged_history(arguments["x"], arguments["y"]) | self._new_call("add"))
        module = module_of(norm) if norm else ""
        if not (history := self._report_input(f"{module}.input", total)).calls:
            total, normed = operator(arguments | {"x": total, "y": torch.zeros_like(total)})
            self._set_history(total, history)
        history |= self._new_call(NORMS[arguments["bias"] is not None], self._tolerances.norm(total.shape[1]))
        return total, self._report_output(f"{module}.output", normed, history)

    def _linear(self, operator: Operator, arguments: Arguments, matrix: Matrix) -> Any:
        """Run `linear`, and pass its input and output to `on_point`.

        A fused matrix, such as QKV, is reported once for each of the checkpoint's modules that it contains.
        Nothing is reported for a product that matches no module: one with a batched input, a transposed
        weight, or only some of a weight's columns.
        """
        x, sources, plan = arguments["x"], matrix.sources, self._weights[id(matrix.value)][1]
        step = self._new_call("linear", self._tolerances.matrix(matrix, plan))
        if x.ndim > 2 or any(source.transposed or source.columns for source in sources):
            result = operator(arguments)  # No module of the checkpoint matches this product.
            self._set_history(result, self.history_of(x) | step)
            return result
        modules = [source.name.removesuffix(".weight") for source in sources]
        input_histories = [self._report_input(f"{module}.input", x) for module in modules]
        history = next((each for each in input_histories if not each.calls), self.history_of(x)) | step
        result, widths = operator(arguments), [source.matrix_shape[0] for source in sources]
        if id(matrix) not in self._gains:  # Measure once how each fused module scales a random input's norm.
            noise = torch.randn(4, x.shape[1], generator=torch.Generator().manual_seed(0)).to(x.device)
            products = operator(arguments | {"x": noise, "bias": None}).split(widths, dim=1)
            self._gains[id(matrix)] = torch.stack([part.norm() for part in products]) / noise.norm()
        parts = zip(modules, sources, result.split(widths, dim=1), self._gains[id(matrix)], strict=True)
        replaced = [
            self.on_point(Point(f"{module}.output", part, history, source.rows, gain * x.norm(dim=1)))
            for module, source, part, gain in parts
        ]
        self._set_history(result, OperatorHistory() if all(replaced) else history)
        return result

    def _fused_experts(self, operator: Operator, arguments: Arguments) -> Any:
        """Run `fused_experts`, passing its input and output to `on_point` and its routing to `on_routing`."""
        name, weights = f"layers.{self.layer}.experts", (arguments["gate_up"], arguments["down"])
        history = self._report_input(f"{name}.input", arguments["x"])
        if self._decision and not self.on_routing(name, self._decision):
            history |= self._decision.history
        limits = [self._tolerances.matrix(*self._weights[id(each)]) for each in weights]  # type: ignore[arg-type]
        history |= self._new_call("fused_experts", EXPERTS_FACTOR * max(limits))
        return self._report_output(f"{name}.output", operator(arguments), history)

    def _indexed_attention(self, operator: Operator, arguments: Arguments) -> Any:
        """Run `indexed_attention`, and repeat the attention if the hook changes the selected keys."""
        mixed, topk_indices = operator(arguments)
        index, *parts, batch, scale = arguments.values()
        history = self._merged_history(index.queries, index.head_weights) | self._new_call("indexer_topk")
        if self.on_topk_indices(f"layers.{self.layer}.selection", index, batch, topk_indices, history):
            mixed = self.ops.latent_attention(*parts, batch, topk_indices, scale)  # type: ignore[call-arg]
        self._set_history(mixed, self._merged_history(*parts) | self._new_call("latent_attention"))
        return mixed, topk_indices

    def _report_input(self, name: str, x: Tensor) -> OperatorHistory:
        """Pass a module's input `x` to `on_point`, and return the operator calls that added error to `x`.

        The result is empty if `on_point` overwrote `x` with the reference's values.
        """
        if not self.on_point(Point(name, x, history := self.history_of(x))):
            return history
        if x.nbytes == x.untyped_storage().nbytes():
            self._set_history(x, OperatorHistory())
        return OperatorHistory()

    def _report_output(self, name: str, x: Tensor, history: OperatorHistory) -> Tensor:
        """Pass a module's output `x` to `on_point`, and return `x`.

        `history` lists the operator calls that produced `x`. It is stored as the history of `x`, unless
        `on_point` overwrote `x` with the reference's values.
        """
        self._set_history(x, OperatorHistory() if self.on_point(Point(name, x, history)) else history)
        return x

    def _new_call(self, operator: str, tolerance: float | None = None) -> OperatorHistory:
        """Return an `OperatorHistory` that holds one new call of `operator`.

        `tolerance` is the relative error that the call may add, and defaults to the usual one for the
        operator.
        """
        call = OperatorCall(next(self._numbers), operator, tolerance or self._tolerances.operator(operator))
        return OperatorHistory(frozenset([call]))

    def _merged_history(self, *values: Any) -> OperatorHistory:
        """Return all the operator calls that have contributed rounding error to any tensor in `values`.

        Unlike in `history_of`, a tensor that no backend operator produced contributes nothing.
        """
        history = OperatorHistory()
        for x in _tensors(values):
            history |= self._histories.get(x.untyped_storage(), OperatorHistory())  # type: ignore[no-untyped-call]
        return history

    def _set_history(self, result: Any, history: OperatorHistory) -> None:
        for x in _tensors(result):
            self._histories[x.untyped_storage()] = self.last_history = history


def module_of(parameter: Parameter) -> str:
    """Return the name that the checkpoint gives to a parameter's module."""
    return parameter.sources[0].name.removesuffix(".weight")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
