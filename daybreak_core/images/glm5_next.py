"""The images of glm5_next: scaled only as far as their number of tokens demands, and never stretched."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from daybreak_core.architectures.description import Model
from daybreak_core.images.patch_grid import LOW_DETAIL_SIDE, ResampledLayout, Size
from daybreak_core.images.processor_config import ImageSettings


@dataclass(frozen=True, kw_only=True)
class GlmLayout(ResampledLayout):
    min_tokens: int
    max_tokens: int

    def fit(self, size: Size, detail: str) -> tuple[Size, Size]:
        width, height = size
        max_tokens = min(self.max_tokens, LOW_DETAIL_SIDE**2) if detail == "low" else self.max_tokens
        least, most = (tokens * self.token_side**2 for tokens in (self.min_tokens, max_tokens))
        canvas = self.padded(width, height)
        if math.prod(canvas) < least:
            growth = math.sqrt(least / (width * height))
            canvas = self.padded(math.ceil(width * growth), math.ceil(height * growth))
        if math.prod(canvas) > most:
            canvas = self._largest_canvas(size, most)
        scale = min(canvas[0] / width, canvas[1] / height, math.inf if width * height < least else 1.0)
        return (max(1, int(width * scale)), max(1, int(height * scale))), canvas

    def _largest_canvas(self, size: Size, area: int) -> Size:
        """That of the greatest height, up to the picture's own, at which it fits. Else one token."""
        width, height = size

        def canvas(scaled_height: int) -> Size:
            return self.padded(max(1, width * scaled_height // height), scaled_height)

        fitting = bisect_right(range(1, height + 1), area, key=lambda rows: math.prod(canvas(rows)))
        return canvas(fitting) if fitting else self.padded(1, 1)


def read_layout(model: Model) -> GlmLayout:
    settings = ImageSettings.of(model)
    settings.expect("patch_expand_factor", 1)
    return GlmLayout(
        **settings.resampled(model, "Glm5NextImageProcessor", usual_patch=14),
        min_tokens=settings.size("min_image_tokens", 16),
        max_tokens=settings.size("max_image_tokens", 8000),
    )
