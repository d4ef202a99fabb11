"""Reads a checkpoint's quantization config, and rejects the variants that `quant.formats` cannot load."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from daybreak_core.architectures.config import Config, read_json
from daybreak_core.errors import SetupError

MODELSLIM_FILE = "quant_model_description.json"
MODELOPT_FILE = "hf_quant_config.json"
# These tools may leave config.json as it was for the float model, and describe the quantization in a separate
# file.
DESCRIPTION_FILES = {
    MODELOPT_FILE: "modelopt",
    "quantize_config.json": "an old AutoGPTQ",
    "quant_config.json": "an old AutoAWQ",
}
DESCRIPTION_KEYS = {"compression_config": "an old llm-compressor", "quantization": "MLX"}
MODELSLIM_KINDS = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16", "W4A8_DYNAMIC")
LAYOUTS = (
    "pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mxfp4-pack-quantized",
    "mixed-precision",
)  # fmt: skip


def read_quantization(folder: Path, config: Config) -> dict[str, Any]:
    """Return the checkpoint's validated quantization config, including its `quant_method`.

    The result is empty for a float checkpoint. Raises a SetupError for a method or a variant that Daybreak
    cannot load.
    """
    owners = [part for part in (config, config.section("text_config")) if "quantization_config" in part]
    if (folder / MODELSLIM_FILE).exists():
        return _read_modelslim(folder / MODELSLIM_FILE) | {"quant_method": "ascend"}
    if not owners:
        found = [(name, tool) for name, tool in DESCRIPTION_FILES.items() if (folder / name).exists()]
        found += [(f"`{key}`", tool) for key, tool in DESCRIPTION_KEYS.items() if config.values.get(key)]
        for name, tool in found:
            raise _unsupported_method(folder, f"{tool} (see its {name})")
        return {}
    section = owners[0].section("quantization_config")
    if (method := section.get("quant_method", str, "an unnamed method")) not in CHECKS:
        raise _unsupported_method(folder, method)
    # ModelOpt keeps the `quant_method` of an FP8 model that it quantizes further.
    if "quant_algo" in section:
        raise _unsupported_method(folder, "modelopt (see its `quant_algo`)")
    section.expect("kv_cache_scheme")
    CHECKS[method](section)
    return section.values


def _unsupported_method(folder: Path, method: str) -> SetupError:
    return SetupError(
        f"The model in {folder} is stored quantized by {method}, but Daybreak reads only "
        f"{', '.join(CHECKS)} and ModelSlim. Serve the float checkpoint, with --quantization."
    )


def is_stored_quantized(quantization: Mapping[str, Any]) -> bool:
    """Return whether a quantization config describes quantized weights that the kernels run directly.

    A float checkpoint gives False. So does one whose quantized weights are all FP8, because FP8 weights are
    converted to float at load and then treated as a float checkpoint.
    """
    if quantization.get("quant_method") != "compressed-tensors":
        return quantization.get("quant_method") not in (None, "fp8")
    kinds = [group["weights"] for group in quantization["config_groups"].values()]
    return any((kind.get("type"), kind["num_bits"]) != ("float", 8) for kind in kinds)


def _read_modelslim(path: Path) -> dict[str, Any]:
    description = read_json(path)
    metadata = description.get("metadata")
    faults = [
        f"`{key}` as {kind}"
        for key, kind in description.items()
        if (key.endswith(".weight") and kind not in MODELSLIM_KINDS)
        or (key in ("kv_cache_type", "kv_quant_type", "fa_quant_type") and kind)
        or (key == "group_size" and not isinstance(kind, int | None))
    ]
    if isinstance(metadata, dict) and metadata.get("quarot"):
        faults.append("online QuaRot rotations")
    if faults:
        raise SetupError(
            f"{path} has {faults[0]}, but Daybreak reads only {', '.join(MODELSLIM_KINDS)} weights, with "
            "offline rotations and a float KV cache. Export the model so, or serve the float one."
        )
    return description


def _check_gptq(config: Config) -> None:
    config.size("bits")
    config.expect("bits", 4, 8)
    config.get("group_size", int)
    config.get("sym", bool, False)
    config.expect(config.either("checkpoint_format", "format"), "gptq", "gptq_v2")
    config.expect("is_marlin_format", False)
    config.expect("pack_dtype", "int32")
    config.expect("rotation")
    config.expect("adapter")  # GPTQModel's low-rank correction of the quantization error.
    # Qwen's own checkpoints have rules that match layers but change nothing, which are accepted.
    rules = config.section("dynamic").values
    if any(changes != {} and not pattern.startswith("-:") for pattern, changes in rules.items()):
        raise config.refuse("dynamic", "Daybreak implements only patterns that leave layers in float")


def _check_awq(config: Config) -> None:
    config.expect("bits", 4)
    config.get("group_size", int)
    config.expect("zero_point", True)
    config.expect(config.either("version", "format"), "gemm", "GEMM")


def _check_block(config: Config, key: str) -> None:
    """Raise unless the key, if present, is a quantization block size: two positive integers."""
    if key in config and [type(side) is int and side > 0 for side in config.get(key, list)] != [True, True]:
        raise config.refuse(key, "it must be a height and a width")


def _check_compressed_tensors(config: Config) -> None:
    config.expect("format", *LAYOUTS)
    config.expect("quantization_status", "compressed", "frozen")
    config.expect("moe_sparsity_config")
    _check_targets(config, "ignore", [])
    config.section("sparsity_config").expect("format", "dense")
    if not (groups := list(_sections(config, "config_groups"))):
        raise config.refuse("config_groups", "it must have a scheme")
    for group in groups:
        _check_targets(group, "targets")
        group.expect("format", *LAYOUTS)
        group.expect("output_activations")
        _check_scheme(group.section("weights"), group.section("input_activations"))
    for transform in _sections(config.section("transform_config"), "config_groups"):
        for place in transform.sections("apply"):
            place.expect("location", "input", "weight_input", "weight_output")
            if place.get("location", str) == "input":
                _check_targets(place, "targets")
                _check_targets(place, "ignore", [])
                transform.get("type", str)
                transform.expect("type", "hadamard")
                transform.expect("randomize", False)
                transform.expect("requires_grad", False)
                if (block := transform.size("head_dim")) & (block - 1):
                    raise transform.refuse("head_dim", "it must be a power of two")


def _check_scheme(weights: Config, activations: Config) -> None:
    weights.expect("type", "int", "float")
    weights.expect("num_bits", 4, 8)
    weights.expect("dynamic", False)
    weights.get("group_size", int, -1)
    bits = weights.size("num_bits")
    if weights.get("type", str, "int") == "int":
        weights.expect("strategy", "tensor", "channel", "group")
        activations.expect("type", "int")
        activations.expect("num_bits", 8)
        is_dynamic = activations.get("dynamic", bool, False)
        activations.expect("strategy", "token" if is_dynamic else "tensor")
    elif bits == 4:
        weights.expect("group_size", 32)
    else:
        weights.expect("strategy", "tensor", "channel", "block")
        _check_block(weights, "block_structure")


def _check_targets(config: Config, key: str, default: list[Any] | None = None) -> None:
    """Raise unless the key lists only module names and valid regular expressions prefixed with "re:".

    `default` is used if the key is absent, and None makes the key required.
    """
    for target in config.get(key, list, default):
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except (AttributeError, re.error):
            raise config.refuse(key, f"{target!r} is neither a name nor a valid pattern") from None


def _sections(config: Config, key: str) -> Iterator[Config]:
    parent = config.section(key)
    return map(parent.section, parent.values)


CHECKS: dict[str, Callable[[Config], None]] = {
    "compressed-tensors": _check_compressed_tensors,
    "gptq": _check_gptq,
    "awq": _check_awq,
    "fp8": lambda config: _check_block(config, "weight_block_size"),
}
