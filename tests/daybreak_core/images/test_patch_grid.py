"""Checks Kimi's image processor against mlx-vlm's results, and GLM's and Qwen's against transformers."""

import hashlib
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.errors import RequestError, SetupError
from testkit.checkpoints.qwen import IMAGE_SETTINGS
from tests.daybreak_core.helpers import described, kimi_model

GOLDEN = json.loads((Path(__file__).parents[1] / "kimi_golden.json").read_text(encoding="utf-8"))["images"]
PUBLISHED_AREAS = {"shortest_edge": 65536, "longest_edge": 16777216}


def make_image(width, height, channels=3):
    y, x, c = np.ogrid[:height, :width, :channels]
    return Image.fromarray(((3 * x + 5 * y + (x * y // 7) * (c + 1) + 80 * c) % 256).astype(np.uint8))


def glm_model(folder, **settings):
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    return described(folder, "glm5_next", 7, vision_config={"patch_size": 14, "spatial_merge_size": 2})


def qwen_model(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_SETTINGS | settings))
    return described(folder, "qwen3_5", 7, vision_config={"patch_size": 16, "spatial_merge_size": 2})


@pytest.mark.parametrize("case", GOLDEN)
def test_kimi_pixels_equal_those_of_the_reference(tmp_path, case):
    layout = load_image_processor(kimi_model(tmp_path, **case["settings"]))
    pixels = layout.pixels(make_image(*case["size"], case["channels"]), "auto")
    width, height = case["padded"]
    assert (pixels.shape, pixels.dtype) == ((3, height, width), np.float32)
    assert layout.grid(tuple(case["size"]), "auto") == (height // 14, width // 14)
    normalization = ((pixels + 1) * 127.5).round().astype(np.uint8).transpose(1, 2, 0)
    assert hashlib.sha256(normalization.tobytes()).hexdigest() == case["rgb_sha256"]


@pytest.mark.parametrize(
    "shape", [(1, 1), (130, 75), (100, 111), (90, 40, 4), (641, 479, 4), (300, 1111), (9000, 3), (2, 9000)]
)
def test_glm_pixels_equal_those_of_transformers(tmp_path, shape):
    oracle, image = Glm5NextImageProcessorPil(max_image_tokens=256), make_image(*shape)
    pixels = load_image_processor(glm_model(tmp_path, max_image_tokens=256)).pixels(image, "auto")
    assert np.array_equal(oracle.patchify(pixels, 14, 2, 2)[0], oracle(image)["pixel_values"])


@pytest.mark.parametrize("max_tokens", [16, 256, 8000])
def test_glm_token_counts_equal_those_of_transformers(tmp_path, max_tokens):
    oracle, draw = Glm5NextImageProcessorPil(max_image_tokens=max_tokens), random.Random(0)
    layout = load_image_processor(glm_model(tmp_path, max_image_tokens=max_tokens))
    for _ in range(2000):
        width, height = (int(10 ** draw.uniform(0, 4)) for _ in range(2))
        tokens = layout.tokens(layout.grid((width, height), "auto"), None)
        assert tokens == [7] * (oracle.get_number_of_image_patches(height, width) // 4)


@pytest.mark.parametrize("shape", [(1, 1), (130, 75), (80, 112), (90, 40, 4), (641, 479, 4), (5, 1000)])
def test_qwen_pixels_equal_those_of_transformers(tmp_path, shape):
    pixels = load_image_processor(qwen_model(tmp_path)).pixels(image := make_image(*shape), "auto")
    oracle = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    assert np.array_equal(oracle.patchify(pixels, 16, 2, 2)[0], oracle(image)["pixel_values"])


@pytest.mark.parametrize("settings", [{"size": PUBLISHED_AREAS}, {"min_pixels": 200704, "max_pixels": 10**6}])
def test_qwen_token_counts_and_refusals_equal_those_of_transformers(tmp_path, settings):
    layout, draw = load_image_processor(qwen_model(tmp_path, **settings)), random.Random(0)
    oracle = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    for _ in range(2000):
        size = width, height = tuple(int(10 ** draw.uniform(0, 4)) for _ in range(2))
        try:
            patches = oracle.get_number_of_image_patches(height, width, {})
        except ValueError:
            with pytest.raises(RequestError, match="200 times as long"):
                layout.grid(size, "auto")
        else:
            assert math.prod(layout.grid(size, "auto")) == patches
            assert math.prod(layout.grid(size, "low")) <= min(patches, 4 * 256)


@pytest.mark.parametrize("family", [kimi_model, glm_model])
def test_low_detail_is_small_and_has_its_own_digest(tmp_path, family):
    layout, image = load_image_processor(family(tmp_path)), make_image(600, 340)
    for size in [(4000, 3000), (8000, 29), (1, 5000), (449, 449)]:
        assert math.prod(layout.grid(size, "low")) <= 4 * 256
    assert layout.digest(image, "low") != layout.digest(image, "auto") == layout.digest(image, "high")


@pytest.mark.parametrize(
    ("family", "settings", "key"),
    [
        (kimi_model, {"fixed_output_tokens": 64}, "fixed_output_tokens"),
        (kimi_model, {"patch_size": 16}, "patch_size"),
        (kimi_model, {"merge_kernel_size": [2, 1]}, "merge_kernel_size"),
        (kimi_model, {"image_std": [1, 0, 1]}, "image_std"),
        (kimi_model, {"transparent_bg_config": {"pattern": "stripes"}}, "pattern"),
        (kimi_model, {"transparent_bg_fill_stage": "never"}, "transparent_bg_fill_stage"),
        (glm_model, {"merge_size": 4}, "merge_size"),
        (glm_model, {"patch_expand_factor": 2}, "patch_expand_factor"),
        (glm_model, {"do_resize": False}, "do_resize"),
        (glm_model, {"image_mean": "grey"}, "image_mean"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, family, settings, key):
    with pytest.raises(SetupError, match=f"processor_config.json has `{key}`"):
        load_image_processor(family(tmp_path, **settings))
