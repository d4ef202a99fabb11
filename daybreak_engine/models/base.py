"""Defines the interface through which the weight loader and the model runner use a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, final

from torch import Tensor

from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.layers.basic import LmHead
from daybreak_engine.layers.context import Residual


class IntermediateTensors(NamedTuple):
    """Holds the activations that one pipeline stage sends to the next."""

    residual: Residual
    topk_indices: Tensor | None  # The positions that the latest sparse attention indexer chose, if any.


class LanguageModel(ABC):
    """Runs one rank's share of a language model, and gives access to its vision encoder if it has one."""

    num_layers: int  # The number of decoder layers, over all pipeline stages.
    head: LmHead
    # A generator function from images, each [3, height, width], to the embeddings of all of them. It yields
    # None after each encoder layer, so that the caller can stop early, and yields the embeddings last.
    vision_encoder: Callable[[Sequence[Tensor]], Iterator[Tensor | None]] | None = None
    # A regular expression for the tensors that a checkpoint may hold besides the declared ones. transformers
    # must ignore them too. `lm_head` is left over only if it copies tied embeddings: see `open_checkpoint`.
    unused_tensors = r"(language_model\.)?lm_head\.weight|.*rotary_emb\.inv_freq"

    @abstractmethod
    def forward(
        self,
        batch: ForwardBatch,
        intermediate: IntermediateTensors | None = None,
        output_rows: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        """Run this pipeline stage's layers on the batch, and update the KV cache and the recurrent state.

        `intermediate` is the previous stage's result, or None on the first stage. The last stage returns the
        final hidden states of the rows in `output_rows` (int32 indices; None means all rows). Any other
        stage returns the input for the next one.
        """

    @final
    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return the [rows, vocabulary size] logits for final hidden states from `forward`.

        This is for tools that need whole logits. The sampler uses `head`, and gathers nothing.
        """
        return self.head(hidden)
