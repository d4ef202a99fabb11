"""Decodes image files, and defines the interface that each model's image processor implements."""

import contextlib
import io
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.tokenizer import Tokenizer

MAX_PIXELS = 8192 * 8192
# Pillow supports more formats, but some of those start external programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImageProcessor(Protocol):
    """Turns a decoded image into the pixel values and the prompt tokens that a vision model expects.

    The methods' `detail` argument is the OpenAI API's image `detail` option. "low" limits the image to a
    small number of tokens, and all other values mean the model's usual size.
    """

    def digest(self, image: Image.Image, detail: str) -> bytes:
        """Return the SHA-256 of the image and of every setting that its pixel values depend on."""

    def grid(self, size: tuple[int, int], detail: str) -> tuple[int, ...]:
        """Return the rows and columns of patches or tiles for an image of this width and height."""

    def pixels(self, image: Image.Image, detail: str) -> NDArray[np.float32]:
        """Return the vision encoder's input, in the order of the prompt's placeholder tokens."""

    def tokens(self, grid: tuple[int, ...], tokenizer: Tokenizer) -> list[int]:
        """Return the prompt tokens for one image with `grid` (rows, columns) of patches or tiles.

        They replace the single placeholder token that the rendered chat has for the image.
        """


def stored_size(data: bytes) -> tuple[int, int]:
    """Read an image's width and height from its header. Applying the EXIF orientation may swap them."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    """Decode an image's first frame to 8-bit RGB or RGBA, with its EXIF orientation applied.

    Transparency is kept, because models differ in the background that they put behind it. Raises a
    RequestError if the file is damaged, is not in one of FORMATS, or has more than MAX_PIXELS pixels.
    """
    with _opened(data) as image:
        image.load()
        raise_if_cancelled()
        shown = _eight_bits(_upright(image))
        raise_if_cancelled()
        mode = "RGBA" if shown.has_transparency_data else "RGB"
        return shown if shown.mode == mode else shown.convert(mode)


class _CancellableFile(io.BytesIO):
    """Wraps an image's bytes in a file whose `read` raises an error once the request has been cancelled.

    Pillow reads a file in small pieces, so this stops a long decode early.
    """

    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        return super().read(size)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open an image and read its header, for use in a `with` block.

    An image of more than MAX_PIXELS pixels is rejected. Any `Exception` here or in the block becomes a
    RequestError.
    """
    try:
        image = Image.open(_CancellableFile(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise RequestError(f"The image has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise RequestError("The bytes are not an image. Send PNG, JPEG, WebP, GIF, BMP or TIFF.") from None
    except Exception as error:  # Pillow's decoders raise many unrelated types on damaged files.
        raise RequestError(f"The image is cut short or damaged ({error}). Send the whole file.") from error


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except (SyntaxError, ValueError, TypeError):  # Ignore a broken EXIF block, as image viewers do.
        return image
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float greyscale image to 8 bits. Pillow's own conversion would clip it."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white = 1 if np.nanmax(values, initial=0) <= 1 else 255
    else:
        white = 65535 if values.max() <= 65535 else 2**31 - 1
    grey = np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    result = Image.fromarray(grey)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result
