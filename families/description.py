"""What the rest of Daybreak knows about a model before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from families.state import StateLayout


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What every family declares. Each adds the sizes that its own forward pass needs."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    state: StateLayout
    # The placeholder that image embeddings replace. None for a text model.
    image_token_id: int | None = None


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
    is_quantized: bool = False  # Some of its weights are stored so.
