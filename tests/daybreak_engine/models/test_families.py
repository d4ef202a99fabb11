"""Compares each family with an independent implementation, in float32, on the cpu and reference backends."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.step import ImageEmbeddings
from testkit.checkpoints import TOKEN_ID
from testkit.checkpoints.decoders import TILE
from testkit.engine import all_logits, embeddings_of, make_runner, prompt_with_images, random_tokens
from testkit.golden import golden_image, read_golden, weights_digest

pytestmark = pytest.mark.parametrize("backend", ["cpu", "reference"])

EXACT = {"quantization": "none", "dtype": "float32"}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 32.0}
QWEN_YARN = YARN | {"original_max_position_embeddings": 128, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
KIMI_K3 = ("kimi_k3", "kimi_k31")  # transformers lacks these two.
IMAGE = TOKEN_ID["<image>"]


def rope_scaling(**scaling):
    """Return config overrides that set `rope_scaling` to `scaling`."""
    if scaling["rope_type"] != "linear":
        scaling["original_max_position_embeddings"] = 128
    return {"rope_scaling": scaling | {"rope_theta": 50000.0}}


def oracle(folder, **overrides):
    """Load the checkpoint in transformers, in float32, as the reference implementation."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if overrides:
        config = type(config)(**config.to_dict() | overrides)
    has_vision = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    network, report = kind.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return network.requires_grad_(False)


def assert_within_1e4(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=1e-4, rtol=0)


def embedded(folder, backend, pixels, tokens):
    """Run the vision encoder on `pixels`, and place its embeddings at the image tokens of `tokens`."""
    rows = embeddings_of(folder, pixels, backend=backend, **EXACT)
    return ImageEmbeddings(np.flatnonzero(np.array(tokens) == IMAGE), rows)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in FAMILIES if family not in KIMI_K3),
        ("llama", rope_scaling(**LLAMA3)),
        ("llama", rope_scaling(rope_type="linear", factor=4.0)),
        ("qwen2", rope_scaling(**YARN)),
        ("qwen3", rope_scaling(**YARN, truncate=False, attention_factor=1.1, beta_fast=8.0)),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_5_text", {"rope_parameters": QWEN_YARN, "max_position_embeddings": 4096}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    ],
)
def test_logits_match_transformers(checkpoint, family, overrides, backend):
    """The prompt is several times `index_topk`, and its chunks end inside pages and indexer pools."""
    folder, tokens = checkpoint(family), random_tokens(300)
    actual = all_logits(make_runner(folder, backend=backend, hf_overrides=overrides, **EXACT), tokens, 37)
    assert_within_1e4(actual, oracle(folder, **overrides)(torch.tensor([tokens])).logits[0])


def test_a_family_that_is_only_a_line_in_the_registry_gets_a_checkpoint(checkpoint, monkeypatch, backend):
    monkeypatch.setitem(FAMILIES, "mistral", FAMILIES["llama"])
    test_logits_match_transformers(checkpoint, "mistral", {}, backend)


def test_idefics3_with_tiles_matches_transformers(checkpoint, backend):
    folder = checkpoint("idefics3")
    pixels = np.random.default_rng(0).uniform(-1, 1, (3, 3, TILE, TILE)).astype(np.float32)
    tokens = [*random_tokens(5), *([IMAGE] * 4 + [10]) * 3, *random_tokens(9)]
    image, runner = embedded(folder, backend, pixels, tokens), make_runner(folder, backend=backend, **EXACT)
    expected = oracle(folder)(torch.tensor([tokens]), pixel_values=torch.tensor(pixels[None])).logits[0]
    for chunk_size in (1, 7, 512):
        assert_within_1e4(all_logits(runner, tokens, chunk_size, [image]), expected)


def test_glms_vision_encoder_matches_transformers(checkpoint, backend):
    folder, image = checkpoint("glm5_next"), golden_image()
    pixels = load_image_processor(open_model(Settings(model=str(folder)))).pixels(image, "auto")
    inputs = Glm5NextImageProcessorPil.from_pretrained(folder)(image, return_tensors="pt")
    expected = oracle(folder).model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    assert_within_1e4(embedded(folder, backend, pixels, []).rows, expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_5_moe", {}), pytest.param("qwen3_5", {"real_heads": True}, marks=pytest.mark.long)],
    ids=str,
)
def test_qwen_with_a_wide_and_a_tall_image_matches_transformers(checkpoint, family, options, backend):
    folder = checkpoint(family, **options)
    tokens, images, grids, pil_images = prompt_with_images(folder, backend=backend, **EXACT)
    ids = torch.tensor([tokens])
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(pil_images, return_tensors="pt")
    expected = oracle(folder)(ids, mm_token_type_ids=(ids == IMAGE).int(), **inputs).logits[0]
    runner = make_runner(folder, backend=backend, **EXACT)
    for chunk_size in (1, 7, 512):
        assert_within_1e4(all_logits(runner, tokens, chunk_size, images, grids=grids), expected)


@pytest.mark.parametrize("options", [{}, {"mxfp4": True}], ids=str)
@pytest.mark.parametrize("family", KIMI_K3)
def test_kimi_meets_its_golden_results(checkpoint, family, options, backend):
    golden = read_golden(family)
    assert weights_digest(checkpoint(family)) == golden["weights_sha256"]
    runner = make_runner(checkpoint(family, **options), backend=backend, **EXACT)
    length = len(golden["prompt"])
    logits = all_logits(runner, golden["prompt"] + golden["greedy"][:-1], 37)
    assert_within_1e4(
        logits.log_softmax(-1)[range(length - 1), golden["prompt"][1:]], golden["prompt_logprobs"]
    )
    assert_within_1e4(logits[length - 1], golden["last_logits"])
    assert logits[length - 1 :].argmax(-1).tolist() == golden["greedy"]


def test_kimi_vision_meets_its_golden_results(checkpoint, backend):
    folder, golden = checkpoint("kimi_k31"), read_golden("vision")
    pixels = load_image_processor(open_model(Settings(model=str(folder)))).pixels(golden_image(), "auto")
    image = embedded(folder, backend, pixels, golden["prompt"])
    assert_within_1e4(image.rows, golden["embeddings"])
    logits = all_logits(make_runner(folder, backend=backend, **EXACT), golden["prompt"], 7, [image])
    assert_within_1e4(logits[-1], golden["last_logits"])
