"""Runs a model's vision encoder without its language model, for the vision service."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.weights.loader import LoadedModel, load_model


class VisionEncoder:
    """Turns preprocessed image tiles into embeddings. Only one thread may use it at a time."""

    def __init__(self, loaded: LoadedModel) -> None:
        assert loaded.network.vision_encoder is not None
        self._encoder, self._ops = loaded.network.vision_encoder, loaded.ops
        self.fingerprint = loaded.fingerprint
        self.device, self.backend, self.fallbacks = (
            str(loaded.ops.device),
            loaded.ops.name,
            loaded.ops.fallbacks,
        )

    @property
    def peak_device_bytes(self) -> int | None:
        return self._ops.accelerator.peak_bytes if self._ops.accelerator else None

    def encode(self, tiles: Sequence[NDArray[np.float32]]) -> Iterator[list[NDArray[np.float32]] | None]:
        """Encode a batch of tiles in one forward pass, as a generator that can be paused or abandoned.

        It yields None between layers. Its last item is a list with each tile's embeddings, as [tokens, hidden
        size]. In a model that does not split images into tiles, a whole image is one tile.
        """
        ends = np.cumsum([tile.size for tile in tiles])  # A tile's tokens are proportional to its pixels.
        for rows in self._encoder([torch.from_numpy(tile).to(self._ops.device) for tile in tiles]):
            yield (
                None
                if rows is None
                else np.split(rows.cpu().numpy().copy(), ends[:-1] * len(rows) // ends[-1])
            )


def load_encoder(settings: Settings, model: Model) -> VisionEncoder:
    """Load only the vision encoder's weights. Raise SetupError if the model takes no images."""
    return VisionEncoder(load_model(settings, model, "vision"))
