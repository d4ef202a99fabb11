"""A model's vision tower, by itself."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from daybreak_core.architectures.description import Model
from daybreak_core.settings import Settings
from daybreak_engine.weights.loader import LoadedModel, load_model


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

    @property
    def peak_device_bytes(self) -> int | None:
        return self._ops.accelerator.peak_bytes if self._ops.accelerator else None

    def encode(self, pictures: Sequence[NDArray[np.float32]]) -> Iterator[list[NDArray[np.float32]] | None]:
        """One pass, which ends with each picture's [tokens, hidden size]. Each None is a chance to stop."""
        ends = np.cumsum([picture.size for picture in pictures])  # Tokens are in proportion to pixels.
        for rows in self._tower([torch.from_numpy(picture).to(self._ops.device) for picture in pictures]):
            yield (
                None
                if rows is None
                else np.split(rows.cpu().numpy().copy(), ends[:-1] * len(rows) // ends[-1])
            )


def load_encoder(settings: Settings, model: Model) -> VisionEncoder:
    return VisionEncoder(load_model(settings, model, "vision"))
