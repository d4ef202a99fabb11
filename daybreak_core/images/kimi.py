"""Implements the image processor of Kimi K3 and K3.1."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from daybreak_core.architectures.description import Model
from daybreak_core.images.patch_grid import LOW_DETAIL_SIDE, PatchImageProcessor, Size
from daybreak_core.images.processor_config import ImageSettings

PLAIN_BACKGROUNDS = {"black": 0, "gray": 128, "white": 255}


@dataclass(frozen=True)
class Background:
    """Describes the grey chessboard that is drawn behind the transparent parts of an image."""

    square_size: int
    # The grey level of the top left square, then that of its neighbours.
    greys: tuple[int, int]

    def behind(self, image: Image.Image) -> Image.Image:
        """Composite an RGBA image over this background, and return the result as an RGB image."""
        rows, columns = (np.arange(side) // self.square_size % 2 == 1 for side in (image.height, image.width))
        board = np.where(rows[:, None] ^ columns, np.uint8(self.greys[1]), np.uint8(self.greys[0]))
        alpha = np.asarray(image.getchannel("A"), np.float32) / np.float32(255)
        showing = (1 - alpha) * board
        # In float32 and rounded down, as in training.
        blends = (alpha * np.asarray(image.getchannel(channel)) + showing for channel in "RGB")
        return Image.merge("RGB", [Image.fromarray(blend.astype(np.uint8)) for blend in blends])


@dataclass(frozen=True, kw_only=True)
class KimiImageProcessor(PatchImageProcessor):
    """Preprocesses images for Kimi: shrinks each image to fit the limits on the number of patches.

    An image is never enlarged. Transparent parts are filled with `background`, if there is one.
    """

    max_patches: int
    max_patches_per_side: int
    # If None, the alpha channel is dropped.
    background: Background | None
    fill_after_resize: bool

    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        longest = self.max_patches_per_side * self.patch_size
        if detail == "low":
            longest = min(longest, LOW_DETAIL_SIDE * self.token_side)
        patches = math.prod(max(1, side // self.patch_size) for side in size)
        scale = min(1.0, math.sqrt(self.max_patches / patches), longest / max(size))
        width, height = (min(max(1, int(side * scale)), longest) for side in size)
        return (width, height), self.padded(width, height)

    def resize_to_rgb(self, image: Image.Image, size: Size) -> Image.Image:
        if self.fill_after_resize:
            return self._opaque(image.resize(size, Image.Resampling.BICUBIC))
        return self._opaque(image).resize(size, Image.Resampling.BICUBIC)

    def _opaque(self, image: Image.Image) -> Image.Image:
        if self.background and image.mode == "RGBA":
            return self.background.behind(image)
        return image.convert("RGB")


def load_processor(model: Model) -> KimiImageProcessor:
    assert model.architecture.image_token_id is not None
    settings = ImageSettings.of(model)
    if "media_proc_cfg" not in settings:
        raise settings.refuse("media_proc_cfg", "it must hold the image settings")
    settings = settings.section("media_proc_cfg")
    settings.expect("fixed_output_tokens")
    settings.expect("transparent_bg_fill_stage", "before_resize", "after_resize")
    return KimiImageProcessor(
        placeholder=model.architecture.image_token_id,
        patch_size=settings.side("patch_size", 14, model, "patch_size"),
        merge_size=settings.side("merge_kernel_size", 2, model, "merge_kernel_size"),
        normalization=settings.normalization(1 / 255, [0.5] * 3, [0.5] * 3),
        max_patches=settings.size("in_patch_limit", 65536),
        max_patches_per_side=settings.size("patch_limit_on_one_side", 512),
        background=_read_background(settings),
        fill_after_resize=settings.get("transparent_bg_fill_stage", str, "before_resize") == "after_resize",
    )


def _read_background(settings: ImageSettings) -> Background | None:
    if "transparent_bg_config" not in settings:
        return None
    board = settings.section("transparent_bg_config")
    board.expect("pattern", "chessboard", *PLAIN_BACKGROUNDS)
    if (grey := PLAIN_BACKGROUNDS.get(board.get("pattern", str, "black"))) is not None:
        return Background(1, (grey, grey))

    def level(key: str, default: int) -> int:
        if not 0 <= (value := board.get(key, int, default)) <= 255:
            raise board.refuse(key, "it must be from 0 to 255")
        return value

    light, dark = level("chessboard_white_value", 255), level("chessboard_gray_value", 200)
    greys = (light, dark) if board.get("chessboard_square_on_top_left", bool, True) else (dark, light)
    return Background(board.size("chessboard_square_size", 16), greys)
