"""A model's values from transformers, which gets a config and tensors, and never runs a folder's code."""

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

# These could name code to fetch, or a quantizer. So could any key that starts with an underscore.
WITHHELD = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
SAMPLED_VALUES = 64

Points = dict[str, Tensor]


def is_implemented(model: Model) -> bool:
    return model.family in transformers.CONFIG_MAPPING


def ask_transformers(model: Model, sources: CheckpointReader, sample: Sample) -> Golden:
    source, points = f"transformers {transformers.__version__}, in float32", Points()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            network = _load(model, sources)
            _add_hooks(network, _module_names(sources.entries), points)
            inputs = {"input_ids": torch.tensor([sample.tokens]), "use_cache": False}
            if sample.image:
                inputs |= _image_inputs(network, model, sample)
                keep = partial(_keep_embeddings, points, sample.placeholders)
                network.get_decoder().register_forward_pre_hook(keep, with_kwargs=True)
            points[LOGITS] = network(**inputs).logits[0]
    except Exception as error:  # It raises many unrelated types.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SetupError(f"{source}, cannot run this model: {reason}. Give --golden.") from error
    return Golden(source, sample, points)


def _load(model: Model, sources: CheckpointReader) -> Any:
    config = transformers.CONFIG_MAPPING[model.family].from_dict(_harmless(model.config))
    sees = model.architecture.image_token_id is not None
    kinds: Any = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if sees
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    checkpoint = sources.checkpoint
    tensors = (
        _expanded(sources.entries)
        if model.quantization
        else {name: checkpoint.read(name) for name in checkpoint.tensors}
    )
    network, loading = kinds[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if loading["missing_keys"]:  # It would go on with random values.
        raise ValueError(f"it finds no {abbreviate_names(sorted(loading['missing_keys']))}")
    return network


def _harmless(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if key not in WITHHELD and not key.startswith("_")
    }


def _floats(entry: WeightEntry) -> Tensor:
    values = entry.read()
    return to_float_matrix(values, torch.float32) if isinstance(values, QuantizedMatrix) else values


def _expanded(entries: Mapping[str, WeightEntry]) -> dict[str, Tensor]:
    """What stored codes stand for, with each layer's experts stacked as transformers keeps them."""
    tensors: dict[str, Tensor] = {}
    stacks: defaultdict[str, defaultdict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(entries):  # A gate's name sorts before its up's.
        if match := EXPERT.fullmatch(name):
            stack = "down_proj" if match[3] in ("down_proj", "w2") else "gate_up_proj"
            stacks[f"{match[1]}.{stack}"][int(match[2])].append(_floats(entries[name]))
        else:
            tensors[name] = _floats(entries[name])
    while stacks:
        name, experts = stacks.popitem()
        tensors[name] = torch.stack([torch.cat(experts[number]) for number in sorted(experts)])
    return tensors


def _module_names(entries: Mapping[str, WeightEntry]) -> Callable[[str, Tensor], str | None]:
    """transformers renames modules as it loads them, so each is known by the values of its weight."""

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
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    for own_name, module in network.named_modules():
        weight, layer = getattr(module, "weight", None), f"layers.{layer_of(own_name)}"
        if own_name.endswith(".experts"):
            keep = partial(_keep_experts, points, f"{layer}.experts")
        elif own_name.endswith(".indexer"):
            keep = partial(_keep_selection, points, f"{layer}.selection")
        elif module not in tables and isinstance(weight, Tensor) and (name := find(own_name, weight)):
            keep = partial(_keep_module, points, name)
        else:
            continue
        module.register_forward_hook(keep, with_kwargs=True)


def _tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _keep_module(points: Points, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """A router that also chooses, or a norm that also gates, gives more than its weight makes."""
    if epsilon := getattr(module, "variance_epsilon", None) or getattr(module, "eps", None):
        points[f"{name}.epsilon"] = torch.tensor([epsilon])
    inputs = _tensors(args, kwargs)
    if inputs and inputs[0].is_floating_point():
        # Some models norm each head on a view that has the heads before the tokens.
        x = inputs[0]
        axes = (1, 2) if x.ndim == 4 and x.stride(1) < x.stride(2) else (0, 0)
        points[f"{name}.input"] = x.transpose(*axes).clone()
        if len(inputs) == 1 and isinstance(output, Tensor):
            points[f"{name}.output"] = output.transpose(*axes).clone()


def _keep_experts(points: Points, name: str, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
    x, *routing = _tensors(args, kwargs)
    points[f"{name}.input"], points[f"{name}.output"] = x.clone(), output.clone()
    for each in routing:
        points[f"{name}.{'shares' if each.is_floating_point() else 'chosen'}"] = each.clone()


def _keep_selection(points: Points, name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    if isinstance(output, Tensor) and not output.is_floating_point():
        points[name] = output.clone()


def _keep_embeddings(points: Points, positions: list[int], _: nn.Module, args: Any, kwargs: Any) -> None:
    points[IMAGE_EMBEDDINGS] = kwargs["inputs_embeds"][0, positions]


def _image_inputs(network: Any, model: Model, sample: Sample) -> dict[str, Any]:
    """From its own preprocessing, of the image as a whole."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(model.folder, backend="pil", trust_remote_code=False)
    options = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}
    inputs = dict(processor(sample.image, return_tensors="pt", **options))
    is_image = [token == model.architecture.image_token_id for token in sample.tokens]
    inputs["mm_token_type_ids"] = torch.tensor([is_image]).int()
    accepted = inspect.signature(network.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
