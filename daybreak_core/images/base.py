"""From the bytes of an image file to what a viewer would show, and how a family lays that out."""

import contextlib
import io
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.errors import RequestError
from daybreak_core.tokenizer.tokenizer import Tokenizer

MAX_PIXELS = 8192 * 8192
# Pillow knows more, but some of those start other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImageLayout(Protocol):
    """How one family turns a decoded image into pixels and tokens. `detail` "low" is the smallest."""

    def digest(self, image: Image.Image, detail: str) -> bytes:
        """SHA-256 of the image and of every setting that its pixels depend on."""

    def grid(self, size: tuple[int, int], detail: str) -> tuple[int, ...]:
        """How an image of this width and height is cut up."""

    def pixels(self, image: Image.Image, detail: str) -> NDArray[np.float32]:
        """The vision tower's input, in the order of the prompt's placeholders."""

    def tokens(self, grid: tuple[int, ...], tokenizer: Tokenizer) -> list[int]:
        """What replaces the one placeholder which the chat format writes for an image."""


def image_layout(model: Model) -> ImageLayout | None:
    """None for a text model."""
    read = None if model.architecture.image_token_id is None else FAMILIES[model.family].images
    return read(model) if read else None


def stored_size(data: bytes) -> tuple[int, int]:
    """Read an image's width and height from its header. Turning it upright may swap them."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    """Decode the first frame, upright, in 8 bits: RGB, or RGBA for a family to put a background behind."""
    with _opened(data) as image:
        image.load()
        raise_if_cancelled()
        shown = _eight_bits(_upright(image))
        raise_if_cancelled()
        mode = "RGBA" if shown.has_transparency_data else "RGB"
        return shown if shown.mode == mode else shown.convert(mode)


class _CancellableFile(io.BytesIO):
    """Lets a cancellation stop Pillow, whose decoders read a file in blocks."""

    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        return super().read(size)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Read an image's header. Any fault of the file, here or inside the block, becomes a RequestError."""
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
    except (SyntaxError, ValueError, TypeError):  # A viewer shows an image whose EXIF block is broken.
        return image
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip."""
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
