"""Reads checkpoints in the compressed-tensors format, which llm-compressor writes.

The config assigns quantization settings to modules by exact name, regex or class.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from daybreak_core.errors import SetupError
from quant.checkpoint import FLOAT_TYPES
from quant.formats import fp8, mxfp4
from quant.formats.contents import INTEGER_TYPES, CheckpointListing, group_size, unpack
from quant.rtn import rotate
from quant.schemes import QuantizedMatrix, WeightFormat

Json = Mapping[str, Any]


def list_matrices(contents: CheckpointListing, config: Json) -> None:
    schemes = [scheme for scheme in config["config_groups"].values() if scheme.get("weights")]
    rotations, quantized = list(_online_rotations(config)), contents.modules_with("weight_scale")
    for name, block in {(name, block) for name, block, _ in rotations}:
        for module in contents.modules_with(part := f"{name}_input.weight"):
            _check_hadamard(contents, f"{module}.{part}", block)
    for name, _, place in rotations:
        _check_rotation_targets(name, place["targets"], [*quantized, *contents.modules_with("weight")])
    for module in set(contents.modules_with("weight")).difference(quantized) if rotations else ():
        if len(contents.entries[f"{module}.weight"].shape) == 2 and _rotation(module, rotations):
            raise SetupError(
                f"`transform_config` rotates the inputs of {module}, which is not quantized. Daybreak "
                "rotates only quantized matrices: export the model with that one in the transform's `ignore`."
            )
    for module in quantized:
        if is_named(module, config.get("ignore") or ()):
            raise contents.error(module, "is quantized, but `ignore` says that it is in float")
        if (scheme := scheme_of(module, schemes)) is None:
            raise contents.error(module, "is quantized, but none of the `config_groups` names it")
        weights, rotation = scheme["weights"], _rotation(module, rotations)
        if weights.get("type", "int") == "int":
            _list_integers(contents, module, scheme, rotation)
        elif weights["num_bits"] == 4:
            mxfp4.list_matrix(contents, module, rotation)
        else:
            fp8.list_matrix(contents, module, "weight_scale", weights.get("block_structure"), rotation)
        if rotation and (inputs := contents.entries[f"{module}.weight"].shape[1]) % rotation:
            raise contents.error(module, f"has {inputs} inputs, which blocks of {rotation} cannot rotate")


def _check_hadamard(contents: CheckpointListing, name: str, block: int) -> None:
    """Remove the stored rotation matrix `name` from the list of weights to load, after validating it.

    Raises a SetupError unless it is the `block` x `block` Hadamard matrix that the kernels have built in.
    """
    contents.claim(name, (*FLOAT_TYPES, "F64"), (block, block))
    stored = contents.checkpoint.read(name).float()
    if not torch.allclose(stored / stored[0].norm(), rotate(torch.eye(block), block), rtol=0.01):
        raise contents.error(name, "is not the Hadamard matrix that `transform_config` describes")


def _check_rotation_targets(transform: str, targets: Sequence[str], modules: Sequence[str]) -> None:
    """Raise a SetupError if the Hadamard rotation `transform` targets modules that do not exist.

    `modules` lists the checkpoint's modules. Ignoring such a target would multiply rotated weights with
    unrotated inputs.
    """
    names = {target for target in targets if not target.startswith("re:")}
    unknown = names.difference(modules, ("Linear", "Embedding"))
    if unknown or (targets and not names and not any(is_named(module, targets) for module in modules)):
        raise SetupError(
            f"`transform_config` applies {transform} to {min(unknown or targets)}, which matches no stored "
            "matrix. Make its `targets` match the tensors' names."
        )


def is_named(module: str, targets: Sequence[str]) -> bool:
    """Return whether any target, an exact name or a `re:` pattern, matches the module."""
    return any(re.match(each[3:], module) if each.startswith("re:") else each == module for each in targets)


def _class_of(module: str) -> str:
    return "Embedding" if module.endswith(("embed_tokens", "embedding")) else "Linear"


def scheme_of(module: str, schemes: Sequence[Json]) -> Json | None:
    """Return the entry of compressed-tensors' `config_groups` that applies to `module`, or None.

    If `schemes` has only one entry, that entry applies to every module. Otherwise, as in compressed-tensors,
    an exact name wins over a regex, and a regex wins over a class name. Among regexes, the first in
    alphabetical order wins. If two entries have the same target, the later entry wins.
    """
    if len(schemes) == 1:
        return schemes[0]
    by_target = {target: scheme for scheme in schemes for target in scheme["targets"]}
    patterns = sorted(each for each in by_target if each.startswith("re:") and is_named(module, [each]))
    return next(
        (by_target[each] for each in (module, *patterns, _class_of(module)) if each in by_target), None
    )


def rotation_of(module: str, config: Json) -> int:
    """Return the block size of the Hadamard rotation of a module's inputs, or 0 if there is none."""
    return _rotation(module, list(_online_rotations(config)))


def _online_rotations(config: Json) -> Iterator[tuple[str, int, Json]]:
    """Yield (name, block size, `apply` entry) for each rotation that is applied to inputs at run time.

    Transforms at other locations are already folded into the weights.
    """
    for name, transform in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        for place in transform.get("apply") or ():
            if place["location"] == "input":
                yield name, transform["head_dim"], place


def _rotation(module: str, rotations: Sequence[tuple[str, int, Json]]) -> int:
    def is_in(targets: Sequence[str]) -> bool:
        return _class_of(module) in targets or is_named(module, targets)

    blocks = [
        block
        for _, block, place in rotations
        if is_in(place["targets"]) and not is_in(place.get("ignore") or ())
    ]
    if len(blocks) > 1:
        raise SetupError(f"`transform_config` rotates {module} twice, but Daybreak implements one rotation.")
    return sum(blocks)


def _list_integers(contents: CheckpointListing, module: str, scheme: Json, rotation: int) -> None:
    weights, activations, read_tensor = (
        scheme["weights"],
        scheme.get("input_activations"),
        contents.checkpoint.read,
    )
    bits, is_packed = weights["num_bits"], f"{module}.weight_packed" in contents.entries
    name = f"{module}.weight_packed" if is_packed else f"{module}.weight"
    outputs, width = contents.claim(name, ["I32" if is_packed else "I8"]).shape
    inputs = width * 32 // bits if is_packed else width
    group = group_size(weights.get("group_size"), inputs)
    grid = outputs, -(-inputs // group)
    shapes = [grid, (outputs,), (1,), (), (1, 1)] if group == inputs else [grid]
    scales = contents.claim(f"{module}.weight_scale", FLOAT_TYPES, *shapes)
    format = WeightFormat(
        bits,
        group,
        8 if activations else contents.activation_bits,
        rotation,
        zero_points=weights.get("symmetric") is False,
        fine_scales=scales.dtype != "BF16",
    )
    zeros, are_zeros_packed = f"{module}.weight_zero_point", False
    if format.zero_points:
        stored = contents.claim(zeros, INTEGER_TYPES, scales.shape, (-(-outputs * bits // 32), grid[1]))
        are_zeros_packed = stored.shape != scales.shape
    if f"{module}.weight_g_idx" in contents.entries:
        format = contents.claim_group_index(format, f"{module}.weight_g_idx", inputs)
    if activations and not activations.get("dynamic"):
        zero = f"{module}.input_zero_point" if activations.get("symmetric") is False else None
        format = replace(format, static=contents.static_scale(f"{module}.input_scale", zero))
    for part in ("weight_zero_point", "input_zero_point"):  # Some writers store zeros for a symmetric scheme.
        if (unused := f"{module}.{part}") in contents.entries and read_tensor(unused).any():
            raise contents.error(unused, "has zero points, although its scheme stores none")
    contents.discard(module, "weight_shape", "weight_zero_point", "input_zero_point")

    def read() -> QuantizedMatrix:
        codes, points = unpack(read_tensor(name), bits) if is_packed else read_tensor(name), None
        if bits == 4 and not is_packed and (codes.min() < -8 or codes.max() > 7):
            raise contents.error(name, "has codes of more than 4 bits")
        if are_zeros_packed:
            points = unpack(read_tensor(zeros).T, bits).T[:outputs]
        elif format.zero_points:
            points = read_tensor(zeros).to(torch.int8).reshape(-1, grid[1]).expand(grid)
        steps = contents.scales(f"{module}.weight_scale").reshape(-1, grid[1]).expand(grid)
        return contents.sort_by_group(QuantizedMatrix(format, codes, steps, points), f"{module}.weight_g_idx")

    contents.add(module, (outputs, inputs), format, read)
