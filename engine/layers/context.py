"""What the layers of one forward pass share."""

from dataclasses import dataclass

from torch import Tensor

from engine.batch import Batch


@dataclass
class Context:
    batch: Batch
    angles: Tensor | None  # None in a model without rotary positions.
    selection: Tensor | None = None  # The positions that the last indexer chose for each row.
