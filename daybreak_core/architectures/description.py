"""What the rest of Daybreak knows about a model before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from daybreak_core.architectures.layers import VisionSpec
from daybreak_core.architectures.mrope import GridPlaces
from daybreak_core.architectures.quantization import is_stored_quantized
from daybreak_core.architectures.state import StateLayout


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What every family declares. Each adds the sizes that its own forward pass needs."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    state: StateLayout
    tied_embeddings: bool = False  # The embedding table is the output head too.
    # The placeholder that image embeddings replace. None for a text model.
    image_token_id: int | None = None
    tower: VisionSpec | None = None
    places: GridPlaces | None = None  # None if a token's rotary position is simply its own.


@dataclass(frozen=True)
class Model:
    name: str
    # Holds the config and the tokenizer, and the weights once `fetch_weights` has run.
    folder: Path
    family: str
    # config.json, with --hf-overrides applied.
    config: Mapping[str, Any]
    architecture: Architecture
    max_model_len: int
    # The checkpoint's own description of it, with its `quant_method`. Empty for a float one.
    quantization: Mapping[str, Any] = field(default_factory=dict)
    # The hub commit that the files come from. Pass it to `fetch_weights`. None for a folder or a URL.
    commit: str | None = None

    @property
    def is_quantized(self) -> bool:
        """Some of its weights run as they are stored."""
        return is_stored_quantized(self.quantization)
