"""What the layers of one forward pass share."""

from dataclasses import dataclass

from torch import Tensor

from daybreak_engine.backends.forward_batch import Batch

# What one layer hands to the next, as [rows, width] each. Unless a family says otherwise, it is the
# terms of a sum, which the next norm adds up on its way.
Residual = list[Tensor]


@dataclass
class ForwardContext:
    batch: Batch
    cos_sin: Tensor | None  # None in a model without rotary positions.
    topk_indices: Tensor | None = None  # The positions that the last indexer chose for each row.
    local_batch: Batch | None = (
        None  # If ranks take turns with pages: the tokens here, as a sequence of their own.
    )
