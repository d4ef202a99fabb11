"""Implements the image processor of GLM-5.3-Flash (model type `glm5_next`)."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_core.images.patch_grid import LOW_DETAIL_SIDE, ResampledImageProcessor, Size
from daybreak_core.images.processor_config import ImageSettings


@dataclass(frozen=True, kw_only=True)
class GlmImageProcessor(ResampledImageProcessor):
    """Preprocesses images for GLM: scales each image to between `min_tokens` and `max_tokens`, and pads it.

    The aspect ratio is kept, and an image that is already within the limits is only padded. Low `detail`
    lowers the upper limit to LOW_DETAIL_SIDE² tokens.
    """

    min_tokens: int
    max_tokens: int

    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        width, height = size
        max_tokens = min(self.max_tokens, LOW_DETAIL_SIDE**2) if detail == "low" else self.max_tokens
        min_area, max_area = (tokens * self.token_side**2 for tokens in (self.min_tokens, max_tokens))
        canvas = self.padded(width, height)
        if math.prod(canvas) < min_area:
            growth = math.sqrt(min_area / (width * height))
            canvas = self.padded(math.ceil(width * growth), math.ceil(height * growth))
        if math.prod(canvas) > max_area:
            canvas = self._largest_canvas(size, max_area)
        scale = min(canvas[0] / width, canvas[1] / height, math.inf if width * height < min_area else 1.0)
        return (max(1, int(width * scale)), max(1, int(height * scale))), canvas

    def _largest_canvas(self, size: Size, area: int) -> Size:
        """Return the padded width and height of an image that is shrunk just enough to fit `area` pixels.

        `size` is the image's size, and its aspect ratio is kept. If nothing fits, returns the size of the
        square that one token covers.
        """
        width, height = size

        def canvas(scaled_height: int) -> Size:
            return self.padded(max(1, width * scaled_height // height), scaled_height)

        fitting = bisect_right(range(1, height + 1), area, key=lambda rows: math.prod(canvas(rows)))
        return canvas(fitting) if fitting else self.padded(1, 1)


def load_processor(model: Model) -> GlmImageProcessor:
    settings = ImageSettings.of(model)
    settings.expect("patch_expand_factor", 1)
    return GlmImageProcessor(
        **settings.resampled(model, "Glm5NextImageProcessor", default_patch_size=14),
        min_tokens=settings.size("min_image_tokens", 16),
        max_tokens=settings.size("max_image_tokens", 8000),
    )
