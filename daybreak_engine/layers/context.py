"""Defines the values that the layers of one forward pass share."""

from dataclasses import dataclass

from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch

# The activations that one layer passes to the next, each [rows, width]. Unless a family defines it otherwise,
# this is the residual and the last sublayer's output, which the next norm adds up in a fused kernel.
Residual = list[Tensor]


@dataclass
class ForwardContext:
    """Holds the inputs that every layer of one forward pass needs besides the hidden states."""

    batch: ForwardBatch
    cos_sin: Tensor | None  # The rotary cosines and sines. None in a model without rotary embeddings.
    topk_indices: Tensor | None = None  # For each row, the positions that the latest indexer chose.
    # With decode context parallelism, the batch to attend over: only this rank's tokens, numbered as if they
    # were the whole sequence. Otherwise None.
    local_batch: ForwardBatch | None = None
