"""The images of glm5_next: scaled only as far as their number of tokens demands, and never stretched."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from PIL import Image

from families.description import Model
from families.pixels import on_white
from families.whole_images import LOW_DETAIL_SIDE, ImageSettings, Size, WholeLayout

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]


@dataclass(frozen=True, kw_only=True)
class GlmLayout(WholeLayout):
    min_tokens: int
    max_tokens: int
    resample: Image.Resampling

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

    def draw(self, image: Image.Image, size: Size) -> Image.Image:
        return on_white(image).resize(size, self.resample)

    def _largest_canvas(self, size: Size, area: int) -> Size:
        """That of the greatest height, up to the picture's own, at which it fits. Else one token."""
        width, height = size

        def canvas(scaled_height: int) -> Size:
            return self.padded(max(1, width * scaled_height // height), scaled_height)

        fitting = bisect_right(range(1, height + 1), area, key=lambda rows: math.prod(canvas(rows)))
        return canvas(fitting) if fitting else self.padded(1, 1)


def read_layout(model: Model) -> GlmLayout:
    assert model.architecture.image_token_id is not None
    settings = ImageSettings.of(model)
    settings.expect(
        "image_processor_type", *(f"Glm5NextImageProcessor{kind}" for kind in ("", "Fast", "Pil"))
    )
    for step in ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"):
        settings.expect(step, True)
    settings.expect("patch_expand_factor", 1)
    settings.expect("resample", *map(int, Image.Resampling))
    # The tower repeats the picture along time, so this is only checked.
    settings.side("temporal_patch_size", 2, model, "temporal_patch_size")
    return GlmLayout(
        placeholder=model.architecture.image_token_id,
        patch_size=settings.side("patch_size", 14, model, "patch_size"),
        merge_size=settings.side("merge_size", 2, model, "spatial_merge_size"),
        levels=settings.levels(settings.get("rescale_factor", float, 1 / 255), CLIP_MEAN, CLIP_DEVIATION),
        min_tokens=settings.size("min_image_tokens", 16),
        max_tokens=settings.size("max_image_tokens", 8000),
        resample=Image.Resampling(settings.get("resample", int, Image.Resampling.BICUBIC)),
    )
