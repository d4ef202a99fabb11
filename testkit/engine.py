"""Builds runners, engines and prompts on test checkpoints, for tests that call the engine directly."""

import itertools

import numpy as np
import pytest
import torch
from PIL.Image import fromarray

from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.settings import Settings
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.runner.persistent_batch import SequenceSpan
from daybreak_engine.runner.vision_encoder import load_encoder
from daybreak_engine.scheduler.request import EngineCoreRequest, ImageInput
from daybreak_engine.scheduler.step import ImageEmbeddings
from kvstore.keys import ImageSpan
from testkit.checkpoints import QWEN35


def families_and_schemes():
    """Yield a test parameter for each model family and quantization scheme.

    Most are marked long: the quick tests cover nearly every family in one scheme, and two families in all.
    """
    for family, scheme in itertools.product(FAMILIES, ("none", "w8a8", "w4a16", "w4a8")):
        is_quick = scheme == "w8a8" or family in ("granitemoe", "kimi_k31")
        # It has every kind of layer in the other Qwen 3.5 families.
        is_quick &= family not in QWEN35 or family == "qwen3_5_moe"
        yield pytest.param(family, scheme, marks=() if is_quick else pytest.mark.long)


def _described(folder, **options):
    settings = Settings(model=str(folder), cache_dir=folder.parent / "cache", **options)
    return settings, open_model(settings)


def make_runner(folder, **options):
    return load_runner(*_described(folder, **options))


def make_encoder(folder, **options):
    return load_encoder(*_described(folder, **options))


def embeddings_of(folder, pixels, **options):
    """Return one image's embeddings, with all its tiles encoded in one batch."""
    *_, pieces = make_encoder(folder, **options).encode(pixels.reshape(-1, *pixels.shape[-3:]))
    return np.concatenate(pieces)


def make_engine(folder, max_num_batched_tokens=512, pages=None, **options):
    """Return an engine on the checkpoint in `folder`. `pages` shrinks its KV cache, to force preemptions."""
    runner = make_runner(folder, max_num_batched_tokens=max_num_batched_tokens, max_model_len=4096, **options)
    runner.num_pages = pages or runner.num_pages
    return EngineCore(
        runner,
        speculation=options.get("speculative_config"),
        async_scheduling=options.get("async_scheduling"),
        max_model_len=4096,
        max_num_seqs=options.get("max_num_seqs", 64),
        max_num_batched_tokens=max_num_batched_tokens,
    )


def all_logits(runner, tokens, chunk_size=512, images=(), first=0, grids=()):
    """Run `tokens` from position `first` on in chunks, and return the logits of each of those positions.

    The pages are used in descending order, so that code that ignores the page table fails.
    """
    tokens, rows = np.array(tokens, np.int32), []
    pages = np.arange(-(-len(tokens) // runner.page_tokens), dtype=np.int32)[::-1]
    slot = 1 if runner.num_slots else 0
    if slot and not first:
        runner.kv.clear_slot(slot)
    for start in range(first, len(tokens), chunk_size):
        span = SequenceSpan(tokens[start : start + chunk_size], start, pages, slot, images, grids)
        rows.append(runner.logits([span]))
    return torch.cat(rows)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def prompt_with_images(folder, **options):
    """Build a prompt of text around a wide image and a tall one.

    Return its tokens, and the images' embeddings, grids and PIL images.
    """
    layout, random = load_image_processor(_described(folder)[1]), np.random.default_rng(0)
    tokens, images, grids, pil_images = random_tokens(21), [], [], []
    for size in [(230, 100), (70, 150)]:
        image = fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize(size)
        rows = embeddings_of(folder, layout.pixels(image, "auto"), **options)
        images.append(ImageEmbeddings(len(tokens) + np.arange(len(rows)), rows))
        grids.append(ImageGrid(len(tokens), layout.grid(size, "auto")))
        pil_images.append(image)
        tokens += layout.tokens(grids[-1].grid, None) + random_tokens(30, seed=len(tokens))
    return tokens, images, grids, pil_images


def request_with_images(folder, sampling, **options):
    """Return an engine request for `prompt_with_images`, with its embeddings filled in."""
    tokens, embedded, grids, _ = prompt_with_images(folder, **options)
    images = [
        ImageInput(ImageSpan(bytes([first]), first, len(each.rows)), each.positions, each.rows, grid)
        for each, (first, grid) in zip(embedded, grids, strict=True)
    ]
    return EngineCoreRequest(tokens, sampling, images=images)
