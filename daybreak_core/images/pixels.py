"""The steps that all image layouts share."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daybreak_core.cancellation import raise_if_cancelled

# An image is hashed in strips of about this size, so that it is never copied whole.
DIGEST_STRIP_PIXELS = 2**20


@dataclass(frozen=True)
class Levels:
    """From 8 bits to what a tower was trained on, for each channel."""

    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def normalise(self, image: Image.Image) -> NDArray[np.float32]:
        """[3, height, width] from RGB."""
        levels = (np.arange(256) * self.scale).astype(np.float32)
        pixels = np.empty((3, image.height, image.width), np.float32)
        for channel, (mean, deviation) in enumerate(zip(self.mean, self.deviation, strict=True)):
            normalised = (levels - np.float32(mean)) / np.float32(deviation)
            pixels[channel] = normalised[np.asarray(image.getchannel(channel))]
        return pixels


def digest_of(image: Image.Image, settings: object) -> bytes:
    """The `repr` of `settings` must be the same in every process."""
    digest = hashlib.sha256(repr((settings, image.mode, image.size)).encode())
    rows = max(DIGEST_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        raise_if_cancelled()
        digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    return digest.digest()


def on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
