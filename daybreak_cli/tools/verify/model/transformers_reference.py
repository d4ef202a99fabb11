"""Computes reference activations and logits by running the model in Hugging Face transformers, in float32.

transformers builds the model from a sanitized config and the tensors, and loads any image processor with
remote code off, so it runs no code from the model's folder.
"""

import copy
import difflib
import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from daybreak_cli.tools.verify.model.golden import IMAGE_EMBEDDINGS, LOGITS, Golden, layer_of
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_engine.weights.sources import CheckpointReader, abbreviate_names
from quant.formats.contents import WeightEntry
from quant.rtn import to_float_matrix
from quant.schemes import QuantizedMatrix

# These config keys could name remote code or a quantizer, as could any key that starts with an underscore.
UNSAFE_CONFIG_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
SAMPLED_VALUES = 64

Points = dict[str, Tensor]


def is_implemented(model: Model) -> bool:
    """Return whether the installed version of transformers implements the model's architecture."""
    return model.family in transformers.CONFIG_MAPPING


def run_transformers(model: Model, sources: CheckpointReader, sample: Sample) -> Golden:
    """Run the test input through transformers, and return the logits and the modules' inputs and outputs.

    `sources` reads the checkpoint's tensors. Modules that cannot be matched to the checkpoint are left out.

    Raise a SetupError if transformers cannot load or run the model.
    """
    source, points = f"transformers {transformers.__version__}, in float32", Points()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            network = _load(model, sources)
            _add_hooks(network, _make_name_finder(sources.entries), points)
            inputs = {"input_ids": torch.tensor([sample.tokens]), "use_cache": False}
            if sample.image:
                inputs |= _image_inputs(network, model, sample)
                hook = partial(_record_embeddings, points, sample.placeholders)
                network.get_decoder().register_forward_pre_hook(hook, with_kwargs=True)
            points[LOGITS] = network(**inputs).logits[0]
    except Exception as error:  # transformers raises many unrelated exception types.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SetupError(f"{source}, cannot run this model: {reason}. Give --golden.") from error
    return Golden(source, sample, points)


def _load(model: Model, sources: CheckpointReader) -> Any:
    """Build the transformers model from the checkpoint's tensors, dequantized if necessary."""
    config = transformers.CONFIG_MAPPING[model.family].from_dict(_sanitized(model.config))
    has_vision = model.architecture.image_token_id is not None
    model_classes: Any = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_vision
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    checkpoint = sources.checkpoint
    tensors = (
        _dequantized(sources.entries)
        if model.quantization
        else {name: checkpoint.read(name) for name in checkpoint.tensors}
    )
    network, loading = model_classes[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if loading["missing_keys"]:  # transformers would initialize these tensors randomly.
        raise ValueError(f"it finds no {abbreviate_names(sorted(loading['missing_keys']))}")
    return network


def _sanitized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of a config without the keys that could make transformers load other code."""
    return {
        key: _sanitized(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if key not in UNSAFE_CONFIG_KEYS and not key.startswith("_")
    }


def _floats(entry: WeightEntry) -> Tensor:
    values = entry.read()
    return to_float_matrix(values, torch.float32) if isinstance(values, QuantizedMatrix) else values


def _dequantized(entries: Mapping[str, WeightEntry]) -> dict[str, Tensor]:
    """Return all weights dequantized, with each layer's experts stacked as transformers expects."""
    tensors: dict[str, Tensor] = {}
    stacks: defaultdict[str, defaultdict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(entries):  # Sorting puts an expert's gate projection before its up projection.
        if match := EXPERT.fullmatch(name):
            stack = "down_proj" if match[3] in ("down_proj", "w2") else "gate_up_proj"
            stacks[f"{match[1]}.{stack}"][int(match[2])].append(_floats(entries[name]))
        else:
            tensors[name] = _floats(entries[name])
    while stacks:
        name, experts = stacks.popitem()
        tensors[name] = torch.stack([torch.cat(experts[number]) for number in sorted(experts)])
    return tensors


def _make_name_finder(entries: Mapping[str, WeightEntry]) -> Callable[[str, Tensor], str | None]:
    """Return a function that maps a transformers module's name and weight to its name in the checkpoint.

    transformers renames modules as it loads them, so a module is identified by its layer and a sample of its
    weight's values. Among several matches, the most similar name wins.
    """

    def signature(weight: Tensor) -> tuple[object, ...]:
        values = weight.flatten()
        return *weight.shape, *values[:: len(values) // SAMPLED_VALUES + 1].tolist()

    modules = defaultdict(list)
    for name, entry in entries.items():
        if name.endswith(".weight") and len(entry.shape) <= 2 and not EXPERT.fullmatch(name):
            modules[signature(_floats(entry))].append(name.removesuffix(".weight"))

    def find(own_name: str, weight: Tensor) -> str | None:
        alike = [name for name in modules[signature(weight)] if layer_of(name) == layer_of(own_name)]
        return next(iter(difflib.get_close_matches(own_name, alike, n=1, cutoff=0)), None)

    return find


def _add_hooks(network: Any, find: Callable[[str, Tensor], str | None], points: Points) -> None:
    """Add forward hooks that store the tensors of norms, linear layers, experts and indexers in `points`.

    `find` maps a transformers module's name and weight to the module's name in the checkpoint.
    """
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    for own_name, module in network.named_modules():
        weight, layer = getattr(module, "weight", None), f"layers.{layer_of(own_name)}"
        if own_name.endswith(".experts"):
            hook = partial(_record_experts, points, f"{layer}.experts")
        elif own_name.endswith(".indexer"):
            hook = partial(_record_selection, points, f"{layer}.selection")
        elif module not in tables and isinstance(weight, Tensor) and (name := find(own_name, weight)):
            hook = partial(_record_module, points, name)
        else:
            continue
        module.register_forward_hook(hook, with_kwargs=True)


def _tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _record_module(points: Points, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """Store a norm's or linear layer's input, output and epsilon in `points`, under the prefix `name`.

    The output is left out if the module takes or returns several tensors, as a router that also selects
    experts or a gated norm does, because Daybreak has no matching value.
    """
    if epsilon := getattr(module, "variance_epsilon", None) or getattr(module, "eps", None):
        points[f"{name}.epsilon"] = torch.tensor([epsilon])
    inputs = _tensors(args, kwargs)
    if inputs and inputs[0].is_floating_point():
        # Some models normalize each head on a transposed view, which has the heads before the tokens.
        x = inputs[0]
        axes = (1, 2) if x.ndim == 4 and x.stride(1) < x.stride(2) else (0, 0)
        points[f"{name}.input"] = x.transpose(*axes).clone()
        if len(inputs) == 1 and isinstance(output, Tensor):
            points[f"{name}.output"] = output.transpose(*axes).clone()


def _record_experts(points: Points, name: str, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
    x, *routing = _tensors(args, kwargs)
    points[f"{name}.input"], points[f"{name}.output"] = x.clone(), output.clone()
    for each in routing:
        points[f"{name}.{'shares' if each.is_floating_point() else 'chosen'}"] = each.clone()


def _record_selection(points: Points, name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if isinstance(output, Tensor) and not output.is_floating_point():
        points[name] = output.clone()


def _record_embeddings(points: Points, positions: list[int], _: nn.Module, args: Any, kwargs: Any) -> None:
    points[IMAGE_EMBEDDINGS] = kwargs["inputs_embeds"][0, positions]


def _image_inputs(network: Any, model: Model, sample: Sample) -> dict[str, Any]:
    """Return the model inputs for the sample's image, from transformers' own processor, without tiling."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(model.folder, backend="pil", trust_remote_code=False)
    options = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}
    inputs = dict(processor(sample.image, return_tensors="pt", **options))
    is_image = [token == model.architecture.image_token_id for token in sample.tokens]
    inputs["mm_token_type_ids"] = torch.tensor([is_image]).int()
    accepted = inspect.signature(network.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
