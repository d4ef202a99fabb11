"""What the runner asks of a model: `embed`, `layer` for each number, `finish`, and `logits`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.layers.attention import Rotary
from daybreak_engine.layers.basic import Embedding
from daybreak_engine.layers.context import Context, Residual


class LanguageModel(ABC):
    depth: int
    embedding: Embedding
    layers: Sequence[object]
    rotary: Rotary | None
    # From pictures, each [3, height, width], to all their embeddings. Each None before is a chance to stop.
    tower: Callable[[Sequence[Tensor]], Iterator[Tensor | None]] | None = None
    # A pattern for the tensors that a checkpoint may hold besides the declared ones. transformers must
    # ignore them too. A head is left over only if it is a copy of tied embeddings: see `open_checkpoint`.
    unused_tensors = r"(language_model\.)?lm_head\.weight|.*rotary_emb\.inv_freq"

    @abstractmethod
    def embed(self, batch: Batch) -> Residual: ...

    @abstractmethod
    def layer(self, number: int, residual: Residual, context: Context) -> Residual: ...

    @abstractmethod
    def finish(self, residual: Residual) -> Tensor:
        """A row for each position, from which `logits` can go on."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...
