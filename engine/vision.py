"""A model's vision tower, by itself."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from engine.loading import LoadedModel, load_model
from families.description import Model
from mesh.errors import SetupError
from mesh.settings import Settings


class VisionEncoder:
    """Not for use by two threads at once."""

    def __init__(self, loaded: LoadedModel) -> None:
        assert loaded.network.tower is not None
        self._tower, self._ops = loaded.network.tower, loaded.ops
        self.fingerprint = loaded.fingerprint
        self.device, self.backend, self.fallbacks = (
            str(loaded.ops.device),
            loaded.ops.name,
            loaded.ops.fallbacks,
        )

    def encode(self, pixels: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
        """Yield an image's [tokens, hidden size] embeddings in pieces. An empty one is a chance to stop."""
        for embeddings in self._tower(torch.from_numpy(pixels).to(self._ops.device)):
            yield np.empty((0, 0), np.float32) if embeddings is None else embeddings.cpu().numpy().copy()


def load_encoder(settings: Settings, model: Model) -> VisionEncoder:
    if model.architecture.image_token_id is None:
        raise SetupError(f"{model.name} takes no images, so it needs no vision service.")
    return VisionEncoder(load_model(settings, model, "vision"))
