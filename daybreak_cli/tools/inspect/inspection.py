"""Checks a model's config, tensor headers, tokenizer, chat template and image settings.

Weight values are never read, so damage inside a tensor shows only in `daybreak verify` or at start-up.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from daybreak_cli.output import count_text
from daybreak_cli.tools.inspect.nearest import FamilyMatch, rank_families
from daybreak_cli.tools.inspect.structure import (
    LayerKind,
    OperatorCoverage,
    ParameterCounts,
    layer_kinds,
    operators_of,
    parameters_of,
)
from daybreak_cli.tools.inspect.tensors import TensorMismatch, declared_sources, entries_of, tensor_faults
from daybreak_core.architectures.config import Config, read_json
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.quantization import MODELOPT_FILE, read_quantization
from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.architectures.rope import apply_overrides
from daybreak_core.errors import SetupError
from daybreak_core.hub.safetensors_headers import TensorHeader, read_headers
from daybreak_core.hub.source import AdapterError, locate
from daybreak_core.settings import Settings
from daybreak_engine.backends import Backend
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.numerics import choose_numerics
from daybreak_engine.shape_trace.backends import traits_of
from daybreak_engine.shape_trace.packing import PackingEstimator
from daybreak_engine.shape_trace.rank import RankTrace
from daybreak_engine.weights.checkpoint import has_tied_and_stored_head, with_untied_head
from daybreak_engine.weights.sources import abbreviate_names
from gateway.requests.prompts import PromptBuilder
from gateway.revisions.revision import load_generation_defaults

TRACED_IMAGE_SIZE = 256, 256


@dataclass
class Inspection:
    """Holds the result of `daybreak inspect`. The fields are the keys of `--json`.

    Any entry in `problems` means that the model cannot be served. `notes` are only for information.
    """

    model: str
    model_type: str | None
    servable: bool | None = False  # None if the config is supported, but the folder has no weights.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored_tensors: int | None = None
    unused_parameters: int | None = None  # Stored but never loaded, such as a multi-token-prediction head.
    quantization: str | None = None
    max_positions: int | None = None
    parameters: ParameterCounts | None = None
    layers: list[LayerKind] = field(default_factory=list)
    operators: list[OperatorCoverage] = field(default_factory=list)
    tensor_faults: list[TensorMismatch] = field(default_factory=list)
    nearest: FamilyMatch | None = None  # Set only if no family accepts the config.
    next_nearest: dict[str, float] = field(default_factory=dict)  # The runners-up, with their similarity.


def inspect_model(settings: Settings) -> Inspection:
    """Check whether the model can be served, without reading its weights, and return the findings.

    Reasons for which `daybreak serve` would refuse the model are reported in `problems`. If the config is not
    supported, the nearest supported architecture is reported instead of the remaining checks. Without weight
    files, the tensors, tokenizer and chat template are not checked. SetupError is still raised if, for
    example, the model cannot be found or its config cannot be read.
    """
    try:
        folder = locate(settings.model, settings.revision)
    except AdapterError as error:
        return Inspection(settings.model, None, problems=[str(error)])
    values = apply_overrides(read_json(folder / "config.json"), settings.hf_overrides)
    model_type = values.get("model_type")
    inspection = Inspection(settings.model, model_type if isinstance(model_type, str) else None)
    headers = None
    try:
        if (headers := read_headers(settings.model, settings.revision)) is None:
            inspection.notes.append("The folder has no weights, so only the config was checked.")
    except SetupError as error:
        inspection.problems.append(str(error))
    inspection.stored_tensors = None if headers is None else len(headers)
    try:
        model = open_model(settings)
    except SetupError as error:
        is_known = inspection.model_type in FAMILIES
        inspection.problems.append(
            str(error) if is_known else f"No family has the `model_type` {model_type!r}."
        )
        _find_nearest(inspection, values, folder, headers)
        return inspection
    _add_trace(inspection, settings, model)
    if headers is not None:
        _check_tensors(inspection, model, headers)
        _check_gateway_files(inspection, model)
    inspection.servable = None if headers is None and not inspection.problems else not inspection.problems
    return inspection


def _add_trace(inspection: Inspection, settings: Settings, model: Model) -> None:
    """Run the model without weights, and record a summary of the model in `inspection`.

    The summary has the parameter counts, the kinds of layers, and which backends have a kernel for each
    operator. An operator that no backend has is added to `inspection.problems`. The run assumes the Ascend
    backend's page size and weight formats, because only Ascend's kernels have limits that depend on those
    two.
    """
    numerics = choose_numerics(settings, model, on_cpu=False)
    rank_trace = RankTrace(model, PackingEstimator(model, numerics, traits_of("ascend")))
    inspection.quantization, inspection.max_positions = (
        model.quantization.get("quant_method"),
        model.max_model_len,
    )
    inspection.parameters, inspection.layers = parameters_of(rank_trace), layer_kinds(rank_trace)
    if rank_trace.network.vision_encoder:
        try:
            rank_trace.image(TRACED_IMAGE_SIZE)
        except SetupError as error:
            remarks = inspection.notes if inspection.stored_tensors is None else inspection.problems
            remarks.append(f"The vision encoder's operators are not listed. {error}")
    inspection.operators = operators_of(rank_trace)
    for operator in inspection.operators:
        if all(each.kind == "missing" for each in operator.backends.values()):
            inspection.problems.append(
                f"No backend has the operator `{operator.name}`. Add it to the reference."
            )


def _check_gateway_files(inspection: Inspection, model: Model) -> None:
    """Check that a gateway could load the tokenizer, chat template, and image and generation settings.

    Any failure is added to `inspection.problems`.
    """
    try:
        load_generation_defaults(model, PromptBuilder(model).tokenizer)
    except SetupError as error:
        if not any(str(error) in problem for problem in inspection.problems):
            inspection.problems.append(str(error))


def _check_tensors(inspection: Inspection, model: Model, headers: dict[str, TensorHeader]) -> None:
    """Compare the checkpoint's tensors with those that the model needs, and record any mismatches.

    `headers` has each stored tensor's dtype and shape. The findings are added to `inspection`.
    """
    if has_tied_and_stored_head(model, headers):
        inspection.notes.append(
            "The embeddings are tied, but lm_head is stored too. It is used if it differs from them, and is "
            "not counted above."
        )
        model = with_untied_head(model)
    network = build_network(scope := WeightScope(Backend(torch.device("cpu"))), model)
    wanted = declared_sources(scope)
    try:
        entries = entries_of(model.folder, headers, model.quantization, wanted)
    except SetupError as error:
        inspection.problems.append(str(error))
        return
    inspection.tensor_faults = tensor_faults(entries, wanted, network)
    if inspection.tensor_faults:
        inspection.problems.append(
            "The tensors are not those that the config describes. "
            "Check that config.json and any --hf-overrides belong to these weights."
        )
        return
    unused = sorted(entries.keys() - wanted.keys())
    inspection.unused_parameters = sum(math.prod(entries[name].shape) for name in unused)
    if unused:
        count = count_text(inspection.unused_parameters)
        inspection.notes.append(
            f"Another {count} parameters are stored and not loaded: {abbreviate_names(unused, 2)}."
        )


def _find_nearest(
    inspection: Inspection, values: dict[str, Any], folder: Path, headers: dict[str, TensorHeader] | None
) -> None:
    """Record in `inspection` which supported architectures are most similar to an unsupported model.

    `values` is the model's config.json. If its `model_type` is supported, the config is compared only with
    that architecture, in order to list every setting that the architecture rejects.
    """
    try:
        quantization = read_quantization(folder, Config(values))
    except SetupError as error:
        quantization = {}
        if str(error) not in inspection.problems:
            inspection.problems.append(str(error))
    inspection.quantization = quantization.get("quant_method") or _stated_quant_method(values, folder)
    names = [inspection.model_type] if inspection.model_type in FAMILIES else list(FAMILIES)
    inspection.nearest, *others = rank_families(names, values, folder, headers, quantization)
    inspection.next_nearest = {each.family: each.similarity for each in others[:3]}


def _stated_quant_method(values: dict[str, Any], folder: Path) -> str | None:
    """Return the name of the checkpoint's quantization method, even if it is unsupported, or None."""
    for part in (values, values.get("text_config")):
        if isinstance(part, dict) and isinstance(section := part.get("quantization_config"), dict):
            return str(section.get("quant_method") or "an unnamed method")
    return "modelopt" if (folder / MODELOPT_FILE).exists() else None
