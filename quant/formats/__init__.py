"""Checkpoint formats. Each is a reader into `QuantizedMatrix`, for a config that `families` has checked."""

from collections.abc import Collection, Mapping
from typing import Any

from quant.checkpoint import Checkpoint
from quant.formats import awq, compressed_tensors, experts, fp8, gptq, modelslim
from quant.formats.contents import Contents, Entry

READERS = {
    "ascend": modelslim.list_matrices,
    "awq": awq.list_matrices,
    "compressed-tensors": compressed_tensors.list_matrices,
    "fp8": fp8.list_matrices,
    "gptq": gptq.list_matrices,
}


def list_entries(
    checkpoint: Checkpoint, quantization: Mapping[str, Any], wanted: Collection[str], activation_bits: int
) -> dict[str, Entry]:
    contents = Contents(checkpoint, wanted, activation_bits)
    if quantization:
        READERS[quantization["quant_method"]](contents, quantization)
    experts.list_one_by_one(contents)
    return contents.entries
