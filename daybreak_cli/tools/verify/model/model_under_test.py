"""Runs a test input through Daybreak's model as a request would: chunked prefill, KV transfer and decode."""

import contextlib
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import IMAGE_EMBEDDINGS, LOGITS
from daybreak_cli.tools.verify.model.hooks import VISION, ForwardHook, Point
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.layers.parameters import Part
from daybreak_engine.runner.model_runner import ModelRunner
from daybreak_engine.runner.persistent_batch import SequenceSpan
from daybreak_engine.runner.vision_encoder import VisionEncoder
from daybreak_engine.scheduler.step import ImageEmbeddings
from daybreak_engine.weights.loader import LoadedModel, load_model
from kvstore.keys import BLOCK_TOKENS

# This size makes chunks end in the middle of pages and indexer pools. It is also small enough for the runner
# to compute all of a chunk's logits at once.
CHUNK_TOKENS = 45
DECODE_STEPS = 8
PREFILL, DECODE = "prefill", "decode"


class ModelUnderTest:
    """Loads the language model and any vision encoder, and runs test inputs through a real `ModelRunner`."""

    def __init__(self, settings: Settings, model: Model, max_tokens: int) -> None:
        """Load the model for samples of up to `max_tokens` tokens. `settings` must describe one rank."""
        self.model = replace(model, max_model_len=max_tokens + 1)
        self._settings = replace(
            settings, max_num_seqs=2, max_num_batched_tokens=CHUNK_TOKENS, kv_cache_memory_bytes=None
        )
        self.parts: dict[Part, LoadedModel] = {"text": load_model(self._settings, self.model, "text")}
        if model.architecture.image_token_id is not None:
            self.parts["vision"] = load_model(self._settings, self.model, "vision")

    def run(self, sample: Sample, hook: ForwardHook | None = None, prefill_only: bool = False) -> Tensor:
        """Run the sample, and return the logits of every position.

        All but the last `DECODE_STEPS` tokens are prefilled in chunks. The KV cache is then transferred to
        other pages, and the remaining tokens are decoded one at a time. With `prefill_only`, the whole sample
        is prefilled. A `hook` forces eager mode. Without one, decode steps use graph capture and replay, as
        in a worker.
        """
        settings = replace(self._settings, enforce_eager=True) if hook else self._settings
        runner, length = ModelRunner(self.parts["text"], settings, self.model), len(sample.tokens)
        images, grids = self._encode(sample, hook)
        prompt = length - (0 if prefill_only else DECODE_STEPS)
        count = -(-length // runner.page_tokens)
        pages, decode_pages = np.arange(2 * count, dtype=np.int32)[::-1].reshape(2, count)
        slot = 0
        if runner.num_pages < 2 * count:
            raise SetupError(f"The KV pool cannot hold {length} tokens twice. Use fewer.")
        runner.capture_graphs()
        rows = []
        with hook.attached(self.parts["text"]) if hook else contextlib.nullcontext():
            for start, end in pairwise([*range(0, prompt, CHUNK_TOKENS), *range(prompt, length + 1)]):
                if start == prompt:
                    _transfer_kv(runner, prompt, pages.tolist(), decode_pages.tolist())
                    pages, slot = decode_pages, int(runner.num_slots > 0)
                decodes = start >= prompt
                if hook:
                    hook.phase, hook.rows = DECODE if decodes else PREFILL, slice(start, end)
                span = SequenceSpan(sample.tokens[start:end], start, pages, slot, images, grids)
                rows.append(runner.logits([span]))
                if hook:
                    hook.on_point(Point(LOGITS, rows[-1].clone(), hook.last_history))
        return torch.cat(rows)

    def _encode(
        self, sample: Sample, hook: ForwardHook | None
    ) -> tuple[list[ImageEmbeddings], list[ImageGrid]]:
        """Run the vision encoder on the sample's image, if any, and return its embeddings and its grid."""
        processor, image, positions = load_image_processor(self.model), sample.image, sample.placeholders
        if processor is None or image is None:
            return [], []
        pixels, loaded = processor.pixels(image, "low"), self.parts["vision"]
        if hook:
            hook.phase, hook.rows = VISION, slice(None)
        with hook.attached(loaded) if hook else contextlib.nullcontext():
            *_, pieces = VisionEncoder(loaded).encode(list(pixels.reshape(-1, *pixels.shape[-3:])))
        rows = np.concatenate(pieces or [])
        if len(rows) != len(positions):
            raise SetupError(
                f"The image makes {len(rows)} tokens here, and {len(positions)} in the reference. "
                "Compare the image settings."
            )
        if hook:
            hook.on_point(Point(IMAGE_EMBEDDINGS, torch.from_numpy(rows), hook.last_history))
        return [ImageEmbeddings(np.array(positions), rows)], [
            ImageGrid(positions[0], processor.grid(image.size, "low"))
        ]


def _transfer_kv(runner: ModelRunner, tokens: int, source: list[int], target: list[int]) -> None:
    """Copy the KV cache of the first `tokens` tokens from the `source` pages to the `target` pages.

    Any recurrent state is copied from state slot 0 to slot 1. The data is serialized on the way, as in a
    transfer from a prefill worker to a decode worker.
    """
    for first in range(0, tokens, BLOCK_TOKENS):
        page, block = first // runner.page_tokens, first % runner.page_tokens // BLOCK_TOKENS
        data = runner.kv.read_block(source[page], block, min(BLOCK_TOKENS, tokens - first))
        runner.kv.write_block(target[page], block, data)
    if runner.num_slots:
        runner.kv.write_slot(1, runner.kv.read_slot(0))
