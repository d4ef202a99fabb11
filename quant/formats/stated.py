"""Predicts how each matrix is quantized from a checkpoint's config alone, without reading any tensors.

Properties that only the tensors reveal are assumed to have their usual values: float16 scales for GPTQ and
AWQ, and no zero points in ModelSlim.
"""

import re
from collections.abc import Mapping
from typing import Any

from quant.formats import compressed_tensors, mxfp4
from quant.formats.contents import group_size
from quant.schemes import WeightFormat

Json = Mapping[str, Any]
# Kimi K3's `ignore` list leaves these out, though only its routed experts are stored in MXFP4.
FLOAT_BESIDE_MXFP4 = re.compile(r"(block_sparse_moe\.gate|routed_expert_(down|up)_proj|_res_proj)$")


def stated_format(
    config: Json, module: str, inputs: int, activation_bits: int, in_layers: bool
) -> WeightFormat | None:
    """Return the quantization format that a checkpoint's config gives `module`, or None for float.

    FP8 also gives None, since it is converted to float. `inputs` is the number of input channels, and
    `activation_bits` is the activation precision for weight-only formats. `in_layers` is false for LM heads,
    routers and vision encoders, which GPTQ and AWQ leave unquantized.
    """
    method = config.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(config, module, inputs, activation_bits)
    if method == "ascend":
        return _modelslim(config, module, inputs, activation_bits)
    if method in ("gptq", "awq") and in_layers and not _is_left_out(config, module):
        group, has_zeros = group_size(config.get("group_size"), inputs), config.get("sym") is not True
        order = int(config.get("desc_act") is True and group < inputs)
        return WeightFormat(
            config.get("bits", 4),
            group,
            activation_bits,
            zero_points=has_zeros,
            fine_scales=True,
            order=order,
        )
    return None


def stated_bits(config: Json, module: str, inputs: int, in_layers: bool) -> float | None:
    """Return the bits per weight that `module` takes on disk according to the config, or None if unquantized.

    The figure includes the overhead of scales, taken to be 16-bit (8-bit in MXFP4), and of zero points. FP8
    gives just 8. `inputs` is the number of input channels. `in_layers` is false for LM heads, routers and
    vision encoders, which GPTQ and AWQ leave unquantized.
    """
    method = config.get("quant_method")
    scheme = _scheme_of(config, module) if method == "compressed-tensors" else None
    if format := stated_format(config, module, inputs, 16, in_layers):
        is_unpacked = scheme and (scheme.get("format") or config.get("format")) == "int-quantized"
        group_bits = 8 if format.fp4 else 16 + format.zero_points * format.bits
        return (8 if is_unpacked else format.bits) + group_bits / format.group
    is_fp8 = scheme or (method == "fp8" and in_layers and not _is_left_out(config, module))
    return 8 if is_fp8 else None


def _scheme_of(config: Json, module: str) -> Json | None:
    if compressed_tensors.is_named(module, config.get("ignore") or ()):
        return None
    if config.get("format") == "mxfp4-pack-quantized" and FLOAT_BESIDE_MXFP4.search(module):
        return None
    schemes = [scheme for scheme in config["config_groups"].values() if scheme.get("weights")]
    return compressed_tensors.scheme_of(module, schemes)


def _compressed_tensors(config: Json, module: str, inputs: int, activation_bits: int) -> WeightFormat | None:
    if (scheme := _scheme_of(config, module)) is None:
        return None
    weights = scheme["weights"]
    if weights.get("type", "int") != "int":
        return mxfp4.weight_format(activation_bits) if weights["num_bits"] == 4 else None
    return WeightFormat(
        weights["num_bits"],
        group_size(weights.get("group_size"), inputs),
        8 if scheme.get("input_activations") else activation_bits,
        compressed_tensors.rotation_of(module, config),
        zero_points=weights.get("symmetric") is False,
        order=int(weights.get("actorder") == "group"),
    )


def _modelslim(config: Json, module: str, inputs: int, activation_bits: int) -> WeightFormat | None:
    kind = config.get(f"{module}.weight", "FLOAT")
    if kind == "W4A8_DYNAMIC":
        return WeightFormat(4, group_size(config.get("group_size"), inputs), 8, fine_scales=True)
    return None if kind == "FLOAT" else WeightFormat(8, inputs, activation_bits if kind == "W8A16" else 8)


def _is_left_out(config: Json, module: str) -> bool:
    for pattern in config.get("dynamic") or ():
        try:
            if re.match(re.sub("^[-+]:", "", pattern), module):
                return bool(pattern.startswith("-:"))
        except re.error:  # Loading relies on the tensors, so a checkpoint with a bad pattern is served.
            continue
    return any(name in module for name in config.get("modules_to_not_convert") or ())
