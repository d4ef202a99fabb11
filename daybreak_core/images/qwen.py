"""Implements the image processor of Qwen's vision models."""

import math
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_core.errors import RequestError
from daybreak_core.images.patch_grid import LOW_DETAIL_SIDE, ResampledImageProcessor, Size
from daybreak_core.images.processor_config import ImageSettings

# Qwen's own limit. Beyond it, an image one token wide would be long enough to exceed the maximum area.
MAX_ASPECT_RATIO = 200


@dataclass(frozen=True, kw_only=True)
class QwenImageProcessor(ResampledImageProcessor):
    """Preprocesses images for Qwen: resizes each side to a multiple of the pixels that one token covers.

    Beyond that, an image is scaled only if its area is outside `min_pixels` to `max_pixels`, or for low
    `detail`.
    """

    min_pixels: int
    max_pixels: int

    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise RequestError(
                f"An image is {size[0]} x {size[1]} pixels, but this model takes none that is more than "
                f"{MAX_ASPECT_RATIO} times as long as it is wide. Crop or pad it.",
                param="messages",
            )
        side, area = self.token_side, math.prod(size)

        def shrunk(max_area: int) -> list[int]:
            return [max(1, int(length / math.sqrt(area / max_area) / side)) * side for length in size]

        sides = [round(length / side) * side for length in size]
        if math.prod(sides) > self.max_pixels:
            sides = shrunk(self.max_pixels)
        elif math.prod(sides) < self.min_pixels:
            sides = [math.ceil(length * math.sqrt(self.min_pixels / area) / side) * side for length in size]
        if detail == "low" and math.prod(sides) > (max_area := (LOW_DETAIL_SIDE * side) ** 2):
            sides = shrunk(max_area)
        width, height = sides
        return (width, height), (width, height)


def load_processor(model: Model) -> QwenImageProcessor:
    settings = ImageSettings.of(model)
    areas = settings.section("size")  # These are areas in pixels, although their keys say "edge".
    return QwenImageProcessor(
        **settings.resampled(model, "Qwen2VLImageProcessor", default_patch_size=16),
        min_pixels=settings.size("min_pixels", areas.size("shortest_edge", 56**2)),
        max_pixels=settings.size("max_pixels", areas.size("longest_edge", 1280 * 28**2)),
    )
