"""FP8 weights, with a scale for each block, output or matrix. No kernel takes them, so they read as float."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from quant.checkpoint import FLOAT_TYPES
from quant.formats.contents import CONVERTED, Contents, Entry
from quant.rtn import rotate


def list_matrices(contents: Contents, config: Mapping[str, Any]) -> None:
    # Despite its name, the first is a factor too.
    for part in ("weight_scale_inv", "weight_scale"):
        for module in contents.modules_with(part):
            list_matrix(contents, module, part, config.get("weight_block_size"))


def list_matrix(
    contents: Contents, module: str, part: str, block: Sequence[int] | None, rotation: int = 0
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

    contents.entries[name] = Entry((outputs, inputs), CONVERTED, read)
