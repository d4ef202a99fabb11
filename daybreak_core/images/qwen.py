"""Qwen's images: stretched to whole tokens, and scaled only as far as a range of areas demands."""

import math
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_core.errors import RequestError
from daybreak_core.images.patch_grid import LOW_DETAIL_SIDE, ResampledLayout, Size
from daybreak_core.images.processor_config import ImageSettings

# Its makers' limit. Beyond it, a side of one token would take the other past the largest area.
MOST_ELONGATION = 200


@dataclass(frozen=True, kw_only=True)
class QwenLayout(ResampledLayout):
    min_pixels: int
    max_pixels: int

    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        if max(size) > MOST_ELONGATION * min(size):
            raise RequestError(
                f"An image is {size[0]} x {size[1]} pixels, but this model takes none that is more than "
                f"{MOST_ELONGATION} times as long as it is wide. Crop or pad it.",
                param="messages",
            )
        side, area = self.token_side, math.prod(size)

        def shrunk(most: int) -> list[int]:
            return [max(1, int(length / math.sqrt(area / most) / side)) * side for length in size]

        sides = [round(length / side) * side for length in size]
        if math.prod(sides) > self.max_pixels:
            sides = shrunk(self.max_pixels)
        elif math.prod(sides) < self.min_pixels:
            sides = [math.ceil(length * math.sqrt(self.min_pixels / area) / side) * side for length in size]
        if detail == "low" and math.prod(sides) > (most := (LOW_DETAIL_SIDE * side) ** 2):
            sides = shrunk(most)
        width, height = sides
        return (width, height), (width, height)


def read_layout(model: Model) -> QwenLayout:
    settings = ImageSettings.of(model)
    areas = settings.section("size")  # They are areas, though their keys speak of edges.
    return QwenLayout(
        **settings.resampled(model, "Qwen2VLImageProcessor", usual_patch=16),
        min_pixels=settings.size("min_pixels", areas.size("shortest_edge", 56**2)),
        max_pixels=settings.size("max_pixels", areas.size("longest_edge", 1280 * 28**2)),
    )
