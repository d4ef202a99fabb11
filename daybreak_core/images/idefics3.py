"""Implements the image processor of Idefics3 and SmolVLM."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.families.idefics3 import Idefics3
from daybreak_core.errors import SetupError
from daybreak_core.hub.file_names import image_settings_file
from daybreak_core.images.pixels import Normalization, image_digest, on_white
from daybreak_core.tokenizer.tokenizer import Tokenizer

MAX_EDGE = 4096  # The published preprocessing never goes past this, whatever its settings.


@dataclass(frozen=True)
class Idefics3ImageProcessor:
    """Splits an image into a grid of square tiles, and appends the whole image as one more tile.

    The image is first scaled so that its longer side is `longest_edge`. Only the whole-image tile is used if
    the scaled image fits one tile, if `split` is false, or for low `detail`.
    """

    tile_size: int
    tokens_per_tile: int
    longest_edge: int
    split: bool
    resample: Image.Resampling
    normalization: Normalization

    def digest(self, image: Image.Image, detail: str) -> bytes:
        return image_digest(image, (self, self.grid(image.size, detail)))

    def grid(self, size: tuple[int, int], detail: str) -> tuple[int, ...]:
        """Return the rows and columns of tiles, or (0, 0) if only the whole image is used."""
        if detail == "low" or not self.split:
            return 0, 0
        width, height = self._scaled(size)
        ratio = width / height
        if width >= height:
            columns = self._tiles_over(width)
            rows = self._tiles_over(int(columns * self.tile_size / ratio))
        else:
            rows = self._tiles_over(height)
            columns = self._tiles_over(int(rows * self.tile_size * ratio))
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def pixels(self, image: Image.Image, detail: str) -> NDArray[np.float32]:
        """Return [tiles, 3, tile_size, tile_size] pixel values.

        Each resize rounds to 8 bits, as in training.
        """
        rows, columns = self.grid(image.size, detail)
        side = self.tile_size
        image = on_white(image).resize(self._scaled(image.size), self.resample)
        if rows:
            image = image.resize((columns * side, rows * side), self.resample)
        tiles = [
            image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            for row in range(rows)
            for column in range(columns)
        ]
        tiles.append(image.resize((side, side), self.resample))
        return np.stack([self.normalization.normalize(tile) for tile in tiles])

    def tokens(self, grid: tuple[int, ...], tokenizer: Tokenizer) -> list[int]:
        rows, columns = grid
        fence, tile = "<fake_token_around_image>", "<image>" * self.tokens_per_tile
        lines = [
            "".join(f"{fence}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        whole = f"{fence}<global-img>{tile}{fence}"
        return tokenizer.encode("".join(lines) + ("\n" if rows else "") + whole)

    def _tiles_over(self, length: int) -> int:
        return -(-length // self.tile_size)

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return `size` scaled so that the longer side is `longest_edge`, with the shorter one made even."""
        width, height = size
        ratio = width / height
        if width >= height:
            short = int(self.longest_edge / ratio)
            return self.longest_edge, max(short + short % 2, 1)
        short = int(self.longest_edge * ratio)
        return max(short + short % 2, 1), self.longest_edge


def load_processor(model: Model) -> Idefics3ImageProcessor:
    architecture = model.architecture
    assert isinstance(architecture, Idefics3)
    tile_size = architecture.vision.tile_size
    path = image_settings_file(model.folder)
    values = read_json(path)
    values = values.get("image_processor", values)
    try:
        for step in ("do_resize", "do_rescale", "do_normalize"):
            if not values.get(step, True):
                raise ValueError(f"`{step}` must be true")
        if values["max_image_size"]["longest_edge"] != tile_size:
            raise ValueError(f"`max_image_size` must be the vision encoder's {tile_size}")
        longest_edge = int(values["size"]["longest_edge"])
        if not 0 < longest_edge <= MAX_EDGE:
            raise ValueError(f"`size` must be from 1 to {MAX_EDGE}")
        return Idefics3ImageProcessor(
            tile_size=tile_size,
            tokens_per_tile=architecture.tokens_per_tile,
            longest_edge=longest_edge,
            split=bool(values.get("do_image_splitting", True)),
            resample=Image.Resampling(values.get("resample", Image.Resampling.LANCZOS)),
            normalization=Normalization(
                scale=float(values.get("rescale_factor", 1 / 255)),
                mean=tuple(np.broadcast_to(values.get("image_mean", 0.5), 3).astype(float).tolist()),
                std=tuple(np.broadcast_to(values.get("image_std", 0.5), 3).astype(float).tolist()),
            ),
        )
    except KeyError as error:
        raise SetupError(f"{path} lacks {error}. Mend it or fetch the model again.") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"{path} cannot be used: {error}. Mend it or fetch the model again.") from error
