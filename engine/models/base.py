"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from torch import Tensor

from engine.batch import Batch


class LanguageModel(ABC):
    # From one image's preprocessed pixels to its embeddings, in pieces. None is a chance to stop.
    tower: Callable[[Tensor], Iterator[Tensor | None]] | None = None
    # A pattern for the tensors that a checkpoint may hold besides the declared ones.
    unused_tensors = r".*lm_head\.weight|.*rotary_emb\.inv_freq"

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Update the batch's state, and give a row for each position from which `logits` can go on."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...
