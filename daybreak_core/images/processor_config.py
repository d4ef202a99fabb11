"""Reading the settings of a model's image processor."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from daybreak_core.architectures.config import Config, read_json
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.hub.source import image_settings_file
from daybreak_core.images.pixels import Levels

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]


class ImageSettings(Config):
    """A model's preprocessing settings, with errors that name their file. Read each with a default."""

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

    def resampled(self, model: Model, processor: str, usual_patch: int) -> dict[str, Any]:
        """The fields of a `ResampledLayout`."""
        self.expect("image_processor_type", *(processor + kind for kind in ("", "Fast", "Pil")))
        for step in ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"):
            self.expect(step, True)
        self.expect("resample", *map(int, Image.Resampling))
        # The tower repeats the picture along time, so this is only checked.
        self.side("temporal_patch_size", 2, model, "temporal_patch_size")
        return {
            "placeholder": model.architecture.image_token_id,
            "patch_size": self.side("patch_size", usual_patch, model, "patch_size"),
            "merge_size": self.side("merge_size", 2, model, "spatial_merge_size"),
            "levels": self.levels(self.get("rescale_factor", float, 1 / 255), CLIP_MEAN, CLIP_DEVIATION),
            "resample": Image.Resampling(self.get("resample", int, Image.Resampling.BICUBIC)),
        }

    def side(self, key: str, default: int, model: Model, tower_key: str) -> int:
        """A size that config.json gives too. Either file may repeat it for the second axis."""
        tower = Config(model.config).section("vision_config")
        own, towers = self.values.get(key, default), tower.values.get(tower_key, default)
        side = towers[0] if isinstance(towers, list) and towers else towers
        if type(side) is not int or side < 1 or towers not in (side, [side, side]):
            raise tower.refuse(tower_key, "Daybreak implements only squares of a whole size")
        if own not in (side, [side, side]):
            raise self.refuse(key, f"`vision_config.{tower_key}` in config.json is {side}")
        return side

    def levels(self, scale: float, mean: list[float], deviation: list[float]) -> Levels:
        def triple(key: str, default: list[float]) -> tuple[float, ...]:
            value = self.values.get(key, default)
            numbers = value if isinstance(value, list) else [value] * 3
            if len(numbers) != 3 or not all(type(n) in (int, float) and math.isfinite(n) for n in numbers):
                raise self.refuse(key, "it must be one number or three")
            return tuple(map(float, numbers))

        levels = Levels(scale, triple("image_mean", mean), triple("image_std", deviation))
        if min(levels.deviation) <= 0:
            raise self.refuse("image_std", "it must be above 0")
        return levels
