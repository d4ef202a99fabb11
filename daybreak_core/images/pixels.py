"""Provides the steps that all image processors share: normalization, hashing and compositing."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daybreak_core.cancellation import raise_if_cancelled

# An image is hashed in strips of about this size, so that it is never copied whole.
DIGEST_STRIP_PIXELS = 2**20


@dataclass(frozen=True)
class Normalization:
    """Rescales 8-bit pixels, and normalizes them by a vision encoder's `image_mean` and `image_std`."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalize(self, image: Image.Image) -> NDArray[np.float32]:
        """Return the normalized [3, height, width] pixel values of an RGB image."""
        levels = (np.arange(256) * self.scale).astype(np.float32)
        pixels = np.empty((3, image.height, image.width), np.float32)
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            normalized = (levels - np.float32(mean)) / np.float32(std)
            pixels[channel] = normalized[np.asarray(image.getchannel(channel))]
        return pixels


def image_digest(image: Image.Image, settings: object) -> bytes:
    """Return the SHA-256 of an image's pixels and its preprocessing `settings`, for use as a cache key.

    `repr(settings)` is hashed, so that string must be the same in every process.
    """
    digest = hashlib.sha256(repr((settings, image.mode, image.size)).encode())
    rows = max(DIGEST_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        raise_if_cancelled()
        digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    return digest.digest()


def on_white(image: Image.Image) -> Image.Image:
    """Composite an RGBA image over white. Any other image is returned unchanged."""
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
