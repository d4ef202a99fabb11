"""Reads quantized checkpoints from other tools, and converts their matrices to `QuantizedMatrix`.

`contents` lists a checkpoint's tensors. Each format has a module with a `list_matrices` function, which
replaces raw tensors in that list, such as `qweight` and `scales`, with one lazily converted entry per matrix.
The readers assume that `daybreak_core.architectures.quantization` has validated the config. `experts` splits
fused expert tensors, and `stated` predicts formats from the config alone.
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

    `quantization` is the checkpoint's quantization config, which is empty for a float checkpoint. `wanted`
    holds the tensor names that the model loads. It is used to resolve alternative names and to drop unused
    zero biases, but other weights are listed whether wanted or not. `activation_bits` (8 or 16) is the
    activation precision to use with weight-only formats such as GPTQ.
    """
    contents = CheckpointListing(checkpoint, wanted, activation_bits)
    if quantization:
        READERS[quantization["quant_method"]](contents, quantization)
    experts.split_fused_experts(contents)
    return contents.entries
