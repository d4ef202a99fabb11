"""Reads Ascend ModelSlim checkpoints.

quant_model_description.json gives each tensor's quantization type, such as W8A8. A quantized `weight` is
stored as int8 in every type. A QuaRot export already has its rotations folded into the weights.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from daybreak_core.errors import SetupError
from quant.checkpoint import FLOAT_TYPES
from quant.formats.contents import CONVERTED, CheckpointListing, WeightEntry, group_size, unpack
from quant.schemes import QuantizedMatrix, WeightFormat

# `rot.weight` undoes QuaRot for a draft model. The others rotate an indexer's queries and keys alike, which
# leaves its scores unchanged.
UNUSED = r"rot\.weight|.*\.indexer\.[qk]_rot"


def list_matrices(contents: CheckpointListing, description: Mapping[str, Any]) -> None:
    for name in [name for name in contents.entries if re.fullmatch(UNUSED, name)]:
        del contents.entries[name]
    for name in [name for name in contents.entries if name.endswith("norm.bias")]:
        if name not in contents.wanted:
            if contents.checkpoint.read(name).any():
                raise SetupError(
                    f"{name} comes from asymmetric smoothing, but Daybreak's RMS norms take no bias. "
                    "Export the model with symmetric smoothing or QuaRot."
                )
            del contents.entries[name]
    for module in contents.modules_with("weight"):
        kind = description.get(f"{module}.weight", "FLOAT")
        if kind == "W8A8":
            _list_static(contents, module)
        elif kind != "FLOAT":
            _list_dynamic(contents, module, kind, description.get("group_size"))


def _list_dynamic(contents: CheckpointListing, module: str, kind: str, stated_group: int | None) -> None:
    """Add a ModelSlim matrix whose activations have no static scale to the list of weights.

    `kind` is the ModelSlim type, such as W8A8_DYNAMIC, and `stated_group` is the config's group size.
    W8A8_MIX also stores static activation scales for decode. They are discarded, because a token's result
    must not depend on whether prefill or decode computed it.
    """
    bits, read_tensor = 4 if kind == "W4A8_DYNAMIC" else 8, contents.checkpoint.read
    rows, inputs = contents.claim(f"{module}.weight", ["I8"]).shape
    outputs, group = rows * 8 // bits, group_size(stated_group, inputs)
    grid = outputs, -(-inputs // group)
    shape = contents.claim(f"{module}.weight_scale", FLOAT_TYPES, (outputs, 1), (outputs,), grid).shape
    contents.claim(offset := f"{module}.weight_offset", FLOAT_TYPES, shape)
    contents.discard(module, "scale_bias", "input_scale", "input_offset", "deq_scale", "quant_bias")
    format = WeightFormat(
        bits,
        group if shape == grid else inputs,
        contents.activation_bits if kind == "W8A16" else 8,
        zero_points=bool(read_tensor(offset).any()),
        fine_scales=True,
    )

    def read() -> QuantizedMatrix:
        codes = read_tensor(f"{module}.weight")
        if bits == 4:  # Two's complement nibbles, two outputs to a byte.
            codes = unpack(codes.T.view(torch.uint8) ^ 0x88, 4).T
        offsets = contents.scales(offset).view(outputs, -1)
        zeros = offsets.clamp(-(1 << bits - 1), (1 << bits - 1) - 1).to(torch.int8)
        if not zeros.float().equal(offsets):
            raise contents.error(offset, f"has offsets that are no {bits}-bit integers")
        scales = contents.scales(f"{module}.weight_scale").view(outputs, -1)
        return QuantizedMatrix(format, codes, scales, zeros if format.zero_points else None)

    contents.add(module, (outputs, inputs), format, read)


def _list_static(contents: CheckpointListing, module: str) -> None:
    """Add a ModelSlim W8A8 matrix, which has a static activation scale, to the list of weights.

    ModelSlim defines its output as (weight codes . input codes + quant_bias) * deq_scale. If the model has a
    bias for this module, one is derived from `quant_bias` and replaces any stored bias.
    """
    read_tensor, bias = contents.checkpoint.read, f"{module}.bias"
    outputs, inputs = contents.claim(f"{module}.weight", ["I8"]).shape
    is_bits = contents.claim(f"{module}.deq_scale", ["F32", "I64"], (outputs,)).dtype == "I64"
    contents.claim(f"{module}.quant_bias", ["I32"], (outputs,))
    contents.discard(module, "weight_scale", "weight_offset", "bias")
    static = contents.static_scale(f"{module}.input_scale", f"{module}.input_offset")
    format = WeightFormat(8, inputs, 8, static=static)

    def products() -> Tensor:
        stored = read_tensor(f"{module}.deq_scale")
        scales = stored.int().view(torch.float32) if is_bits else stored
        if not scales.isfinite().all():
            raise contents.error(f"{module}.deq_scale", "holds NaN or infinity")
        return scales

    def bias_steps() -> Tensor:
        sums = read_tensor(f"{module}.weight").sum(1)
        return read_tensor(f"{module}.quant_bias") + sums * static.zero

    def read() -> QuantizedMatrix:
        if (
            bias not in contents.wanted
            and (bias_steps() * products()).abs().max() > 8 * products().abs().max()
        ):
            raise contents.error(f"{module}.quant_bias", "holds a bias, which this family's layer lacks")
        return QuantizedMatrix(format, read_tensor(f"{module}.weight"), products()[:, None] / static.step)

    contents.add(module, (outputs, inputs), format, read)
    if bias in contents.wanted:
        contents.entries[bias] = WeightEntry((outputs,), CONVERTED, lambda: bias_steps() * products())
