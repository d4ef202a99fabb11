"""Everything that `daybreak inspect` finds out. Its fields are the keys of `--json`."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from daybreak_cli.output import count_text
from daybreak_cli.tools.inspect.nearest import Likeness, rank_families
from daybreak_cli.tools.inspect.structure import (
    LayerKind,
    Operator,
    Parameters,
    layer_kinds,
    operators_of,
    parameters_of,
)
from daybreak_cli.tools.inspect.tensors import TensorFault, declared_sources, entries_of, tensor_faults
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
from daybreak_engine.shape_trace.packing import Packing
from daybreak_engine.shape_trace.rank import RankTrace
from daybreak_engine.weights.checkpoint import has_tied_and_stored_head, with_untied_head
from daybreak_engine.weights.sources import abbreviate_names
from gateway.requests.prompts import PromptBuilder
from gateway.revisions.revision import load_generation_defaults

TRACED_IMAGE = 256, 256


@dataclass
class Inspection:
    model: str
    model_type: str | None
    servable: bool | None = False  # None if the config is supported, but the folder has no weights.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored_tensors: int | None = None
    unused_parameters: int | None = None  # Stored, and known to be of no use in serving.
    quantization: str | None = None
    max_positions: int | None = None
    parameters: Parameters | None = None
    layers: list[LayerKind] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    tensor_faults: list[TensorFault] = field(default_factory=list)
    nearest: Likeness | None = None  # Only if no family takes the config.
    next_nearest: dict[str, float] = field(default_factory=dict)


def inspect_model(settings: Settings) -> Inspection:
    try:
        folder = locate(settings.model, settings.revision)
    except AdapterError as error:
        return Inspection(settings.model, None, problems=[str(error)])
    values = apply_overrides(read_json(folder / "config.json"), settings.hf_overrides)
    model_type = values.get("model_type")
    found = Inspection(settings.model, model_type if isinstance(model_type, str) else None)
    headers = None
    try:
        if (headers := read_headers(settings.model, settings.revision)) is None:
            found.notes.append("The folder has no weights, so only the config was checked.")
    except SetupError as error:
        found.problems.append(str(error))
    found.stored_tensors = None if headers is None else len(headers)
    try:
        model = open_model(settings)
    except SetupError as error:
        is_known = found.model_type in FAMILIES
        found.problems.append(str(error) if is_known else f"No family has the `model_type` {model_type!r}.")
        _find_nearest(found, values, folder, headers)
        return found
    _rank_trace(found, settings, model)
    if headers is not None:
        _check_tensors(found, model, headers)
        _check_gateway_files(found, model)
    found.servable = None if headers is None and not found.problems else not found.problems
    return found


def _rank_trace(found: Inspection, settings: Settings, model: Model) -> None:
    """With Ascend's pages and formats, since that backend alone has limits that depend on them."""
    numerics = choose_numerics(settings, model, on_cpu=False)
    rank_trace = RankTrace(model, Packing(model, numerics, traits_of("ascend")))
    found.quantization, found.max_positions = model.quantization.get("quant_method"), model.max_model_len
    found.parameters, found.layers = parameters_of(rank_trace), layer_kinds(rank_trace)
    if rank_trace.network.vision_encoder:
        try:
            rank_trace.image(TRACED_IMAGE)
        except SetupError as error:
            remarks = found.notes if found.stored_tensors is None else found.problems
            remarks.append(f"The vision tower's operators are not listed. {error}")
    found.operators = operators_of(rank_trace)
    for operator in found.operators:
        if all(each.kind == "missing" for each in operator.backends.values()):
            found.problems.append(f"No backend has the operator `{operator.name}`. Add it to the reference.")


def _check_gateway_files(found: Inspection, model: Model) -> None:
    """Load the tokenizer, the chat template, and the image and generation settings, as a gateway does."""
    try:
        load_generation_defaults(model, PromptBuilder(model).tokenizer)
    except SetupError as error:
        if not any(str(error) in problem for problem in found.problems):
            found.problems.append(str(error))


def _check_tensors(found: Inspection, model: Model, headers: dict[str, TensorHeader]) -> None:
    if has_tied_and_stored_head(model, headers):
        found.notes.append(
            "The embeddings are tied, but lm_head is stored too. It is used if it differs from them, and is "
            "not counted above."
        )
        model = with_untied_head(model)
    network = build_network(scope := WeightScope(Backend(torch.device("cpu"))), model)
    wanted = declared_sources(scope)
    try:
        entries = entries_of(model.folder, headers, model.quantization, wanted)
    except SetupError as error:
        found.problems.append(str(error))
        return
    found.tensor_faults = tensor_faults(entries, wanted, network)
    if found.tensor_faults:
        found.problems.append(
            "The tensors are not those that the config describes. "
            "Check that config.json and any --hf-overrides belong to these weights."
        )
        return
    unused = sorted(entries.keys() - wanted.keys())
    found.unused_parameters = sum(math.prod(entries[name].shape) for name in unused)
    if unused:
        count = count_text(found.unused_parameters)
        found.notes.append(
            f"Another {count} parameters are stored and not loaded: {abbreviate_names(unused, 2)}."
        )


def _find_nearest(
    found: Inspection, values: dict[str, Any], folder: Path, headers: dict[str, TensorHeader] | None
) -> None:
    try:
        quantization = read_quantization(folder, Config(values))
    except SetupError as error:
        quantization = {}
        if str(error) not in found.problems:
            found.problems.append(str(error))
    found.quantization = quantization.get("quant_method") or _refused_method(values, folder)
    names = [found.model_type] if found.model_type in FAMILIES else list(FAMILIES)
    found.nearest, *others = rank_families(names, values, folder, headers, quantization)
    found.next_nearest = {each.family: each.similarity for each in others[:3]}


def _refused_method(values: dict[str, Any], folder: Path) -> str | None:
    for part in (values, values.get("text_config")):
        if isinstance(part, dict) and isinstance(section := part.get("quantization_config"), dict):
            return str(section.get("quant_method") or "an unnamed method")
    return "modelopt" if (folder / MODELOPT_FILE).exists() else None
