"""Reads and validates the settings of a model's image processor."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from daybreak_core.architectures.config import Config, read_json
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.hub.file_names import image_settings_file
from daybreak_core.images.pixels import Normalization

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]


class ImageSettings(Config):
    """Gives typed access to a model's image processor config, and raises errors that name that file.

    Callers must pass a default for every key, because the inherited error for a missing key names
    config.json.
    """

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._path = path

    @classmethod
    def of(cls, model: Model) -> "ImageSettings":
        path = image_settings_file(model.folder)
        settings = cls(path, read_json(path))
        return settings.section("image_processor") if "image_processor" in settings else settings

    def section(self, key: str) -> "ImageSettings":
        return ImageSettings(self._path, super().section(key).values)

    def refuse(self, key: str, reason: str) -> SetupError:
        shown = json.dumps(self.values.get(key))
        return SetupError(f"{self._path} has `{key}` = {shown}, but {reason}. Mend it or fetch it again.")

    def resampled(self, model: Model, processor: str, default_patch_size: int) -> dict[str, Any]:
        """Read the settings that Qwen's and GLM's image processors share, such as the patch size.

        Returns them as keyword arguments for a `ResampledImageProcessor`. `processor` is the transformers
        class name that the file's `image_processor_type` must match.
        """
        self.expect("image_processor_type", *(processor + kind for kind in ("", "Fast", "Pil")))
        for step in ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"):
            self.expect(step, True)
        self.expect("resample", *map(int, Image.Resampling))
        # The vision encoder repeats the image along the time axis, so this size is only validated.
        self.side("temporal_patch_size", 2, model, "temporal_patch_size")
        return {
            "placeholder": model.architecture.image_token_id,
            "patch_size": self.side("patch_size", default_patch_size, model, "patch_size"),
            "merge_size": self.side("merge_size", 2, model, "spatial_merge_size"),
            "normalization": self.normalization(
                self.get("rescale_factor", float, 1 / 255), CLIP_MEAN, CLIP_STD
            ),
            "resample": Image.Resampling(self.get("resample", int, Image.Resampling.BICUBIC)),
        }

    def side(self, key: str, default: int, model: Model, vision_key: str) -> int:
        """Return the patch size or merge size that the image processor config gives under `key`.

        Raises a SetupError unless `vision_config` in config.json has the same size under `vision_key`. Either
        file may give the size as one number, or as a pair of equal numbers. `default` stands in for a key
        that either file lacks.
        """
        vision_config = Config(model.config).section("vision_config")
        own, vision_value = self.values.get(key, default), vision_config.values.get(vision_key, default)
        side = vision_value[0] if isinstance(vision_value, list) and vision_value else vision_value
        if type(side) is not int or side < 1 or vision_value not in (side, [side, side]):
            raise vision_config.refuse(vision_key, "Daybreak implements only squares of a whole size")
        if own not in (side, [side, side]):
            raise self.refuse(key, f"`vision_config.{vision_key}` in config.json is {side}")
        return side

    def normalization(self, scale: float, mean: list[float], std: list[float]) -> Normalization:
        """Read `image_mean` and `image_std`, and return the pixel normalization that they describe.

        `mean` and `std` are the defaults. `scale` multiplies the 8-bit pixel values first, and is usually
        1/255.
        """

        def triple(key: str, default: list[float]) -> tuple[float, ...]:
            value = self.values.get(key, default)
            numbers = value if isinstance(value, list) else [value] * 3
            if len(numbers) != 3 or not all(type(n) in (int, float) and math.isfinite(n) for n in numbers):
                raise self.refuse(key, "it must be one number or three")
            return tuple(map(float, numbers))

        normalization = Normalization(scale, triple("image_mean", mean), triple("image_std", std))
        if min(normalization.std) <= 0:
            raise self.refuse("image_std", "it must be above 0")
        return normalization
