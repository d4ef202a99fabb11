"""Reads GPTQ checkpoints.

`qweight` is int32 [inputs * bits / 32, outputs], `qzeros` [groups, outputs * bits / 32] and `scales` [groups,
outputs]. `g_idx` gives each input's group. Codes and zero points are unsigned, and are packed from the lowest
bits up.
"""

from collections.abc import Mapping
from typing import Any

from quant.checkpoint import FLOAT_TYPES
from quant.formats.contents import CheckpointListing, group_size, unpack
from quant.schemes import QuantizedMatrix, WeightFormat


def list_matrices(contents: CheckpointListing, config: Mapping[str, Any]) -> None:
    for module in contents.modules_with("qweight"):
        _list_matrix(contents, module, config)


def _list_matrix(contents: CheckpointListing, module: str, config: Mapping[str, Any]) -> None:
    bits, read_tensor = config["bits"], contents.checkpoint.read
    words, outputs = contents.claim(f"{module}.qweight", ["I32"]).shape
    inputs = words * 32 // bits
    group = group_size(config.get("group_size"), inputs)
    groups = -(-inputs // group)
    contents.claim(f"{module}.qzeros", ["I32"], (groups, outputs * bits // 32))
    is_fine = contents.claim(f"{module}.scales", FLOAT_TYPES, (groups, outputs)).dtype != "BF16"
    is_symmetric = config.get("sym") is True
    format = WeightFormat(
        bits, group, contents.activation_bits, zero_points=not is_symmetric, fine_scales=is_fine
    )
    if f"{module}.g_idx" in contents.entries:
        format = contents.claim_group_index(format, f"{module}.g_idx", inputs)
    # Version 1 of the format stores every zero point minus one.
    is_first = (config.get("checkpoint_format") or config.get("format")) != "gptq_v2"
    ones = is_first * (0x11111111 if bits == 4 else 0x01010101)

    def read() -> QuantizedMatrix:
        zeros = unpack(read_tensor(f"{module}.qzeros") + ones, bits).T
        if is_symmetric and zeros.any():
            raise contents.error(f"{module}.qzeros", "has zero points, although `sym` is true")
        codes, scales = unpack(read_tensor(f"{module}.qweight").T, bits), contents.scales(f"{module}.scales")
        matrix = QuantizedMatrix(format, codes, scales.T, None if is_symmetric else zeros)
        return contents.sort_by_group(matrix, f"{module}.g_idx")

    contents.add(module, (outputs, inputs), format, read)
