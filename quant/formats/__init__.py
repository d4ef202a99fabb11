"""Reads quantized checkpoints from other tools, and converts their matrices to `QuantizedMatrix`.

Each format has a module, whose `list_matrices` replaces the format's raw tensors in a `contents` listing with
entries that convert on demand. `daybreak_core.architectures.quantization` has validated the config by then.
`experts` splits fused expert tensors, and `stated` predicts formats from the config alone.
"""

from collections.abc import Collection, Mapping
from typing import Any

from quant.checkpoint import Checkpoint
from quant.formats import awq, compressed_tensors, experts, fp8, gptq, modelslim
from quant.formats.contents import CheckpointListing, WeightEntry

READERS = {
    "ascend": modelslim.list_matrices,
    "awq": awq.list_matrices,
    "compressed-tensors": compressed_tensors.list_matrices,
    "fp8": fp8.list_matrices,
    "gptq": gptq.list_matrices,
}


def list_entries(
    checkpoint: Checkpoint, quantization: Mapping[str, Any], wanted: Collection[str], activation_bits: int
) -> dict[str, WeightEntry]:
    """List a checkpoint's weights under the names and shapes that the unquantized model would have.

    `quantization` is the checkpoint's quantization config, and `wanted` the names that the model loads.
    `activation_bits` applies to formats that quantize only weights.
    """
    contents = CheckpointListing(checkpoint, wanted, activation_bits)
    if quantization:
        READERS[quantization["quant_method"]](contents, quantization)
    experts.split_fused_experts(contents)
    return contents.entries
