"""Quantizes a model's weights and packs them into the memory layout of a backend's kernels.

The result is cached on disk, so that a later start can skip the work.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import track
from torch import Tensor

from daybreak_core.settings import Quantization
from daybreak_core.telemetry.logs import logs_json
from daybreak_engine.backends import Backend
from daybreak_engine.backends.reference import PackedMatrices
from daybreak_engine.layers.parameters import Array, Matrix, Parameter, TensorSlice
from daybreak_engine.numerics import Numerics
from daybreak_engine.weights.sources import CheckpointReader, FormatOf, abbreviate_names, stored_format
from quant.cache import WeightCache
from quant.rtn import quantize
from quant.schemes import Precision, QuantizedMatrix, WeightFormat, format_for

log = logging.getLogger(__name__)


class PackingPlan(NamedTuple):
    """Says in which format a parameter will be packed.

    A `format` of None means float. `as_stored` means that the checkpoint's quantized values are used without
    requantizing.
    """

    format: WeightFormat | None = None
    as_stored: bool = False
    # If stored quantized weights cannot run as they are: what is done instead, and why.
    change: tuple[str, str] | None = None


def plan_matrix(
    matrix: Matrix, format_of: FormatOf, scheme: Quantization, extras: Collection[str]
) -> PackingPlan:
    """Choose the format in which a weight matrix will be loaded.

    `format_of` returns a checkpoint tensor's quantized format, or None for float. A float matrix is quantized
    to `scheme`, as far as its `precision` and width allow. If any part of the matrix is stored quantized,
    `scheme` is ignored: the matrix keeps its stored values, or is expanded to float if no kernel can run
    those. `extras` are the optional format features that the backend supports, such as zero points.
    """
    if not any(map(format_of, matrix.sources)):
        return PackingPlan(format_for(scheme, matrix.precision, matrix.inputs))
    format, change = stored_format(matrix, format_of, extras)
    return PackingPlan(format, format is not None, change)


class WeightLoader:
    """Loads weights onto a backend, from the on-disk cache of packed weights if they are there.

    Otherwise it reads them from the checkpoint, quantizes and packs them, and adds them to the cache.
    """

    def __init__(
        self, sources: CheckpointReader, cache: WeightCache, ops: Backend, numerics: Numerics
    ) -> None:
        self._sources, self._cache, self._ops, self._numerics = sources, cache, ops, numerics
        # The same tensors have other values under another quantization config, so the digest covers both.
        self.digest = cache.content_digest(sources.checkpoint) + sources.description_digest
        self.packed_bytes = 0  # The total size of the parameters loaded so far.

    def load(self, parameters: Sequence[Parameter], label: str) -> list[PackingPlan]:
        """Load each of `parameters` into its `value` attribute, and return the format chosen for each.

        `label` names the weights in the progress bar. The packed size is added to `packed_bytes`, and a
        warning is logged for stored quantized weights that cannot run as they are.
        """
        ops, numerics = self._ops, self._numerics
        rules = self._sources.format, numerics.scheme, ops.format_extras
        plans = [
            plan_matrix(each, *rules) if isinstance(each, Matrix) else PackingPlan() for each in parameters
        ]
        _announce_changes(parameters, plans)
        layout = (ops.name, ops.packing_version, numerics.version, numerics.scheme, numerics.float_dtype)
        cached = self._cache.get(
            repr((self.digest, layout, parameters, plans)),
            lambda: self._pack(parameters, plans, label),
        )
        self.packed_bytes += sum(tensor.nbytes for tensor in cached.values())
        by_parameter: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in cached.items():
            owner, name = key.split("/")
            by_parameter[int(owner)][name] = tensor
        for number, (parameter, plan) in enumerate(zip(parameters, plans, strict=True)):
            tensors = by_parameter[number]
            if isinstance(parameter, Array):
                parameter.value = tensors["value"].to(ops.device)
            else:
                shape, exact = (parameter.outputs, parameter.inputs), parameter.precision is Precision.FLOAT
                parameter.value = ops.bind(PackedMatrices(tensors, plan.format, *shape, exact))
        return plans

    def _pack(
        self, parameters: Sequence[Parameter], plans: Sequence[PackingPlan], label: str
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the packed tensors of all parameters, named for the weight cache.

        To bound memory, the parameters are packed one at a time, and so are the experts of a parameter.
        """
        scheme = self._numerics.scheme
        task = f"Packing {label}" if scheme == "none" else f"Quantizing {label} to {scheme}"
        if is_quiet := logs_json():
            log.info("%s", task)
        console = Console(stderr=True, quiet=is_quiet)
        for number, parameter in enumerate(track(parameters, task, console=console, disable=is_quiet)):
            if isinstance(parameter, Array):
                packed = {"value": self._sources.array(parameter, self._numerics.float_dtype)}
            else:
                packed = self._pack_all(parameter, plans[number])
            while packed:
                name = next(iter(packed))
                yield f"{number}/{name}", packed.pop(name)

    def _pack_all(self, matrix: Matrix, plan: PackingPlan) -> dict[str, Tensor]:
        """Pack each expert of a matrix, and stack the results. A dense matrix counts as one expert."""
        stacks = {}
        for number, sources in enumerate(matrix.experts):
            for name, tensor in self._ops.pack(self._matrix(matrix, sources, plan), matrix.gated).items():
                if name not in stacks:
                    stacks[name] = tensor.new_empty(len(matrix.experts), *tensor.shape)
                stacks[name][number] = tensor
        return stacks

    def _matrix(
        self, matrix: Matrix, sources: Sequence[TensorSlice], plan: PackingPlan
    ) -> Tensor | QuantizedMatrix:
        if plan.format and plan.as_stored:
            return self._sources.quantized(sources, plan.format)
        if plan.format:
            return quantize(self._sources.matrix(sources), plan.format)
        if matrix.precision is Precision.FLOAT:
            return self._sources.matrix(sources)
        return self._sources.matrix(sources, self._numerics.float_dtype or self._sources.dtype(sources[0]))


def _announce_changes(parameters: Sequence[Parameter], plans: Sequence[PackingPlan]) -> None:
    """Warn about quantized checkpoint weights that must be converted, for example expanded to float.

    One warning is logged for each cause.
    """
    names: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for parameter, plan in zip(parameters, plans, strict=True):
        if plan.change:
            names[plan.change] |= dict.fromkeys(source.name for source in parameter.sources)
    for (action, cause), affected in names.items():
        log.warning(
            "%s do not run as stored. They %s, because %s", abbreviate_names(affected, 2), action, cause
        )
