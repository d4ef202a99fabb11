"""Defines what the rest of Daybreak knows about a model before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from daybreak_core.architectures.layers import VisionSpec
from daybreak_core.architectures.mrope import MRope
from daybreak_core.architectures.quantization import is_stored_quantized
from daybreak_core.architectures.state import StateLayout


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Holds what every model architecture declares: its main sizes, cache layout and vision encoder.

    Subclasses add the specs of the layers.
    """

    vocab_size: int
    hidden_size: int
    max_positions: int
    state: StateLayout
    tied_embeddings: bool = False  # Whether the LM head uses the embedding table as its weight.
    # The id of the placeholder token that image embeddings replace. None for a text model.
    image_token_id: int | None = None
    vision: VisionSpec | None = None
    # Computes M-RoPE positions. None if a token's rotary position is simply its index.
    mrope: MRope | None = None


@dataclass(frozen=True)
class Model:
    """Describes a model to serve: its name, its files, its config and its architecture."""

    name: str
    # Holds the config and the tokenizer, and the weights once `fetch_weights` has run.
    folder: Path
    family: str
    # config.json, with --hf-overrides applied.
    config: Mapping[str, Any]
    architecture: Architecture
    max_model_len: int
    # The checkpoint's quantization config, including `quant_method`. Empty for a float checkpoint.
    quantization: Mapping[str, Any] = field(default_factory=dict)
    # The hub commit that the files come from. Pass it to `fetch_weights`. None for a folder or a URL.
    commit: str | None = None

    @property
    def is_quantized(self) -> bool:
        """Return whether the checkpoint is already quantized, in a format that the kernels run directly.

        An FP8 checkpoint gives False, because its weights are converted to float at load.
        """
        return is_stored_quantized(self.quantization)
