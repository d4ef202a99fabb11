"""Layouts that keep a picture whole: scaled, padded with black, and one token to a square of patches."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daybreak_core.images.pixels import Levels, digest_of, on_white
from daybreak_core.tokenizer.tokenizer import Tokenizer

Size = tuple[int, int]  # Width and height.

# With `detail` "low", an image has at most as many tokens as a square with this many a side.
LOW_DETAIL_SIDE = 16


@dataclass(frozen=True, kw_only=True)
class WholeLayout(ABC):
    placeholder: int
    patch_size: int
    merge_size: int
    levels: Levels

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    def digest(self, image: Image.Image, detail: str) -> bytes:
        return digest_of(image, (self, self.fit(image.size, detail)))

    def grid(self, size: Size, detail: str) -> tuple[int, ...]:
        """Rows and columns of patches."""
        _, (width, height) = self.fit(size, detail)
        return height // self.patch_size, width // self.patch_size

    def pixels(self, image: Image.Image, detail: str) -> NDArray[np.float32]:
        """[3, height, width]. The padding, right and below, is normalised with the rest."""
        scaled, padded = self.fit(image.size, detail)
        canvas = Image.new("RGB", padded)
        canvas.paste(self.draw(image, scaled))
        return self.levels.normalise(canvas)

    def tokens(self, grid: tuple[int, ...], tokenizer: Tokenizer) -> list[int]:
        return [self.placeholder] * (math.prod(grid) // self.merge_size**2)

    def padded(self, width: int, height: int) -> Size:
        return width + -width % self.token_side, height + -height % self.token_side

    @abstractmethod
    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        """The picture's size once it is scaled, and once it is padded."""

    @abstractmethod
    def draw(self, image: Image.Image, size: Size) -> Image.Image:
        """The picture at this size, in RGB."""


@dataclass(frozen=True, kw_only=True)
class ResampledLayout(WholeLayout):
    """Drawn as transformers' image processors do."""

    resample: Image.Resampling

    def draw(self, image: Image.Image, size: Size) -> Image.Image:
        return on_white(image).resize(size, self.resample)
