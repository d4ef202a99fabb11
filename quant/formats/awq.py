"""Reads AWQ checkpoints in the GEMM layout.

`qweight` is int32 [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales` [groups, outputs]. Each
int32 holds its four even outputs in its low nibbles, followed by the four odd ones.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quant.checkpoint import FLOAT_TYPES
from quant.formats.contents import CheckpointListing, group_size, unpack
from quant.schemes import QuantizedMatrix, WeightFormat


def list_matrices(contents: CheckpointListing, config: Mapping[str, Any]) -> None:
    for module in contents.modules_with("qweight"):
        _list_matrix(contents, module, config)


def _list_matrix(contents: CheckpointListing, module: str, config: Mapping[str, Any]) -> None:
    inputs, words = contents.claim(f"{module}.qweight", ["I32"]).shape
    group = group_size(config.get("group_size"), inputs)
    groups = -(-inputs // group)
    contents.claim(f"{module}.qzeros", ["I32"], (groups, words))
    is_fine = contents.claim(f"{module}.scales", FLOAT_TYPES, (groups, 8 * words)).dtype != "BF16"
    format = WeightFormat(4, group, contents.activation_bits, zero_points=True, fine_scales=is_fine)

    def by_output(part: str) -> Tensor:
        codes = unpack(contents.checkpoint.read(f"{module}.{part}"), 4)
        return codes.view(-1, words, 2, 4).permute(1, 3, 2, 0).reshape(8 * words, -1)

    def read() -> QuantizedMatrix:
        scales = contents.scales(f"{module}.scales").T
        return QuantizedMatrix(format, by_output("qweight"), scales, by_output("qzeros"))

    contents.add(module, (8 * words, inputs), format, read)
