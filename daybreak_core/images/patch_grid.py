"""Provides the base of image processors that cut one resized image into a grid of patches."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daybreak_core.images.pixels import Normalization, image_digest, on_white
from daybreak_core.tokenizer.tokenizer import Tokenizer

Size = tuple[int, int]  # Width and height.

# With `detail` "low", an image gets at most LOW_DETAIL_SIDE x LOW_DETAIL_SIDE tokens.
LOW_DETAIL_SIDE = 16


@dataclass(frozen=True, kw_only=True)
class PatchImageProcessor(ABC):
    """Resizes an image, pads it with black, and gives it one token per `merge_size`² patches."""

    placeholder: int
    patch_size: int
    merge_size: int
    normalization: Normalization

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that one token covers."""
        return self.patch_size * self.merge_size

    def digest(self, image: Image.Image, detail: str) -> bytes:
        return image_digest(image, (self, self.fit(image.size, detail)))

    def grid(self, size: Size, detail: str) -> tuple[int, ...]:
        """Return the rows and columns of patches for an image of this width and height."""
        _, (width, height) = self.fit(size, detail)
        return height // self.patch_size, width // self.patch_size

    def pixels(self, image: Image.Image, detail: str) -> NDArray[np.float32]:
        """Resize, pad and normalize an image, and return its [3, height, width] pixel values.

        The black padding is added at the right and the bottom, before normalization.
        """
        scaled, padded = self.fit(image.size, detail)
        canvas = Image.new("RGB", padded)
        canvas.paste(self.resize_to_rgb(image, scaled))
        return self.normalization.normalize(canvas)

    def tokens(self, grid: tuple[int, ...], tokenizer: Tokenizer) -> list[int]:
        return [self.placeholder] * (math.prod(grid) // self.merge_size**2)

    def padded(self, width: int, height: int) -> Size:
        """Round a width and a height up to multiples of the pixels that one token covers per side."""
        return width + -width % self.token_side, height + -height % self.token_side

    @abstractmethod
    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        """Return the size that an image is resized to, and its size after padding."""

    @abstractmethod
    def resize_to_rgb(self, image: Image.Image, size: Size) -> Image.Image:
        """Return the image resized to `size`, in RGB."""


@dataclass(frozen=True, kw_only=True)
class ResampledImageProcessor(PatchImageProcessor):
    """Composites an image over white and resizes it, as transformers' image processors do."""

    resample: Image.Resampling

    def resize_to_rgb(self, image: Image.Image, size: Size) -> Image.Image:
        return on_white(image).resize(size, self.resample)
