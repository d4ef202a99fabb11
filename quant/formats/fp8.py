"""Reads FP8 checkpoints, which have a scale per block, per output or per matrix.

No kernel takes FP8 weights, so they are dequantized to float as they are read.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from quant.checkpoint import FLOAT_TYPES
from quant.formats.contents import CONVERTED, CheckpointListing, WeightEntry
from quant.rtn import rotate


def list_matrices(contents: CheckpointListing, config: Mapping[str, Any]) -> None:
    # Despite its name, `weight_scale_inv` is multiplied with the weights too.
    for part in ("weight_scale_inv", "weight_scale"):
        for module in contents.modules_with(part):
            list_matrix(contents, module, part, config.get("weight_block_size"))


def list_matrix(
    contents: CheckpointListing, module: str, part: str, block: Sequence[int] | None, rotation: int = 0
) -> None:
    outputs, inputs = contents.claim(name := f"{module}.weight", ["F8_E4M3", "F8_E5M2"]).shape
    height, width = block or (1, inputs)
    grid = -(-outputs // height), -(-inputs // width)
    shapes = [grid] if block else [grid, (outputs,), (1,), (), (1, 1)]
    contents.claim(f"{module}.{part}", (*FLOAT_TYPES, "F8_E8M0"), *shapes)
    contents.discard(module, "input_scale")

    def read() -> Tensor:
        values = contents.checkpoint.read(name).float()
        scales = contents.scales(f"{module}.{part}").reshape(-1, grid[1])
        if not block:
            return rotate(values.mul_(scales), rotation)
        for rows, row_scales in zip(values.split(height), scales, strict=True):
            rows *= row_scales.repeat_interleave(width)[:inputs]
        return rotate(values, rotation)

    contents.entries[name] = WeightEntry((outputs, inputs), CONVERTED, read)
