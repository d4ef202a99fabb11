"""Runs the scheduler's chunks through the model. See `daybreak_engine.scheduler.step.Runner` for the
contract.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.architectures.description import Model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import peak_memory_bytes
from daybreak_engine.kv_cache.capacity import addressable_pages, plan_capacity
from daybreak_engine.kv_cache.device_pools import DevicePools
from daybreak_engine.kv_cache.mapped_pools import mapped_token_bytes
from daybreak_engine.kv_cache.memory_claims import MemoryClaims
from daybreak_engine.kv_cache.pools import slot_bytes, token_bytes
from daybreak_engine.runner.expert_load import ExpertLoad
from daybreak_engine.runner.forward import Stage
from daybreak_engine.runner.input_buffers import StepInputs
from daybreak_engine.runner.sampler import Logits, logprobs_of, sample
from daybreak_engine.scheduler.step import Chunk, ChunkResult, Usage
from daybreak_engine.weights.loader import LoadedModel, load_model
from kvstore.keys import BLOCK_TOKENS

# Scoring a prompt needs every row's logits. They are made this many rows at a time.
LOGIT_ROWS = 64
# Steps with guesses come in many shapes, and Python's share shrinks as they grow.
MOST_RECORDED_GUESSERS = 4
GROUP_STEP = 8


class ModelRunner:
    ranks, depth, communication_seconds = 1, 1, 0.0

    def __init__(self, loaded: LoadedModel, settings: Settings, model: Model) -> None:
        self._network = Stage(loaded.network, loaded.ops, loaded.placement)
        self._ops, self._eager, turns = loaded.ops, settings.enforce_eager, loaded.placement.context.size
        ops, layout, dtype = loaded.ops, loaded.state.layout, loaded.numerics.kv_dtype
        self._samples = loaded.placement.samples
        self.fingerprint = loaded.fingerprint
        self.device, self.backend = str(ops.device), ops.name
        self.page_tokens = ops.page_tokens * turns  # Each of that many ranks holds a part.
        self.block_bytes, self.snapshot_bytes = BLOCK_TOKENS * token_bytes(layout, dtype), slot_bytes(layout)
        longest = -(-model.max_model_len // self.page_tokens)
        max_rows, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
        self._largest_group = min(max_rows, sequences)
        self._logits = torch.empty(
            max(sequences, LOGIT_ROWS), model.architecture.vocab_size, device=ops.device
        )
        self._experts = ExpertLoad(ops, loaded.choices, len(self._logits))
        self._decode_steps: dict[tuple[int, int], Callable[[], None]] = {}

        def allocate(pages: int, slots: int) -> None:
            self.num_pages, self.num_slots = pages, slots
            # A last page and slot, for the padding and other ranks' tokens to be written to.
            spare = int(ops.pads_steps or turns > 1)
            self._pools = ops.pools(layout, dtype, pages + spare, slots + spare)
            state, is_host, places = self._pools.tensors, ops.accelerator is None, model.architecture.places
            self._inputs = StepInputs(max_rows, sequences, longest, state, ops.device, is_host, places)

        memory, page_bytes = None, ops.page_tokens * token_bytes(layout, dtype)
        if ops.accelerator:
            steps = trial_steps(max_rows, sequences, model.max_model_len, self.page_tokens)
            allocate(-(-max(spans[-1].stop for spans in steps) // self.page_tokens), 1)
            memory = ops.accelerator.measure(lambda: self._try_steps(steps))
            if isinstance(self._pools, DevicePools):
                page_bytes += self._pools.extra_page_bytes
        in_file = ops.page_tokens * mapped_token_bytes(layout, dtype) if settings.latent_pool_dir else 0
        sizes = memory, page_bytes, self.snapshot_bytes, longest, in_file
        if ops.accelerator:
            capacity = plan_capacity(settings, *sizes)
        else:
            weights = loaded.weight_bytes
            with MemoryClaims(settings.cache_dir, loaded.fingerprint.hex()[:16]) as claims:
                others = claims.claimed_by_others
                capacity = plan_capacity(settings, *sizes, weight_bytes=weights, claimed_by_others=others)
                pool = capacity.pages * (page_bytes - in_file) + capacity.slots * self.snapshot_bytes
                claims.claim(self, weights, pool)
        allocate(
            addressable_pages(capacity.pages, layout, ops.page_tokens, ops.largest_state), capacity.slots
        )

    @property
    def fallbacks(self) -> Sequence[str]:
        return self._ops.fallbacks

    def usage(self) -> Usage:
        device_bytes = self._ops.accelerator.peak_bytes if self._ops.accelerator else None
        return Usage(peak_memory_bytes(), device_bytes, self._experts.layers, self._experts.tokens)

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], list[ChunkResult]]:
        return self.run(chunks).copy

    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        logits = self.logits(chunks)
        return [_settle(chunk, logits) for chunk in chunks]

    def logits(self, chunks: Sequence[Chunk]) -> Iterator[Logits]:
        """Compute the step. Gives a row for each position to score or sample from, valid until the next."""
        rows, images = sum(chunk.end - chunk.start for chunk in chunks), self._inputs.image_rows(chunks)
        wanted = _rows_to_predict(chunks)
        drawn = sum(chunk.guesses + 1 for chunk in chunks if chunk.sample)
        is_common = rows == len(chunks) or (len(chunks) <= MOST_RECORDED_GUESSERS and rows <= LOGIT_ROWS)
        if rows == drawn == len(wanted) and is_common and images is None and not self._eager:
            padding = self._padding(rows) if self._ops.pads_steps and rows == len(chunks) else []
            self._inputs.fill([*chunks, *padding])
            logits = self._fetch(self._decode(rows + len(padding), len(chunks) + len(padding))[:rows])
            self._experts.count_gathered(rows)
            return logits
        self._inputs.fill(chunks)
        hidden = self._network.forward(self._inputs.batch(rows, len(chunks), images))
        self._experts.count_pass()
        if self._ops.accelerator:  # Once the step returns, other threads may copy its blocks.
            self._ops.accelerator.synchronize()
        return self._predict(hidden, wanted)

    def _try_steps(self, steps: Sequence[Sequence[range]]) -> None:
        """They show what memory steps need, and what falls back."""
        size, pages = self.page_tokens, np.arange(self.num_pages, dtype=np.int32)
        tokens = np.arange(len(pages) * size, dtype=np.int32) % self._logits.shape[1]
        for spans in steps:
            chunks = []
            for span in spans:
                page, start = divmod(span.start, size)
                positions = range(start, start + len(span))
                chunks.append(_idle_chunk(tokens[page * size :], positions, pages[page:], 0))
            self._inputs.fill(chunks)
            rows = sum(map(len, spans))
            hidden = self._network.forward(self._inputs.batch(rows, len(spans)))
            if rows > len(spans):
                list(self._predict(hidden, list(range(min(rows, LOGIT_ROWS)))))
            elif self._network.is_last:  # A decode step makes all its logits at once.
                self._network.logits(hidden)
        self._experts.clear()

    def _padding(self, sequences: int) -> list[Chunk]:
        """One-token chunks that fill a decode step up to 1, 2, 4 or a multiple of 8 sequences.

        Each has a position of its own in the spare page, since kernels may require distinct targets.
        """
        group = sequences + -sequences % (GROUP_STEP if sequences > 4 else 1 << (sequences - 1).bit_length())
        tokens, page = np.zeros(GROUP_STEP, np.int32), np.array([self.num_pages], np.int32)
        count = min(group, self._largest_group) - sequences
        return [_idle_chunk(tokens, range(n, n + 1), page, self.num_slots) for n in range(count)]

    def _decode(self, rows: int, sequences: int) -> Tensor:
        """A step that draws from every row. It is recorded the first time that it has this shape."""
        out = self._logits[:rows]
        if replay := self._decode_steps.get((rows, sequences)):
            replay()
        else:
            network, batch = self._network, self._inputs.batch(rows, sequences)

            def step() -> None:
                hidden = network.forward(batch)
                if network.is_last:
                    self._ops.copy(network.logits(hidden), out)
                self._experts.gather()

            self._decode_steps[rows, sequences] = self._ops.record(step)
        return out

    def _predict(self, hidden: Tensor, rows: list[int]) -> Iterator[Logits]:
        for first in range(0, len(rows) if self._network.is_last else 0, LOGIT_ROWS):
            indices = torch.tensor(
                rows[first : first + LOGIT_ROWS], dtype=torch.int32, device=self._ops.device
            )
            logits = self._network.logits(self._ops.take_rows(hidden, indices))
            self._experts.count_pass()  # A model may leave its last feed-forward until here.
            yield from self._fetch(logits)

    def _fetch(self, logits: Tensor) -> Iterator[Logits]:
        """Wait for the device. Of several ranks, only the one that samples gets the rows."""
        if not self._samples and self._ops.accelerator:
            self._ops.accelerator.synchronize()
        return iter(logits.cpu().numpy() if self._samples else ())

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        return self._pools.read_block(page, block, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        self._pools.write_block(page, block, data)

    def read_slot(self, slot: int) -> bytes:
        return self._pools.read_slot(slot)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._pools.write_slot(slot, data)

    def copy_slot(self, source: int, target: int) -> None:
        self._pools.copy_slot(source, target)

    def clear_slot(self, slot: int) -> None:
        self._pools.clear_slot(slot)


def _idle_chunk(tokens: NDArray[np.int32], positions: range, pages: NDArray[np.int32], slot: int) -> Chunk:
    return Chunk(tokens, 0, positions.start, positions.stop, pages, slot, SamplingParams(0), sample=False)


def _scored_positions(chunk: Chunk) -> range:
    """The positions whose next token is a prompt token to report on."""
    return range(chunk.start, min(chunk.end, chunk.prompt_length - 1) if chunk.score else 0)


def _rows_to_predict(chunks: Sequence[Chunk]) -> list[int]:
    rows: list[int] = []
    first = 0
    for chunk in chunks:
        rows += range(first, first + len(_scored_positions(chunk)))
        first += chunk.end - chunk.start
        if chunk.sample:
            rows += range(first - 1 - chunk.guesses, first)
    return rows


def _settle(chunk: Chunk, logits: Iterator[Logits]) -> ChunkResult:
    """Take this chunk's rows from `logits`."""
    params, scored = chunk.sampling, _scored_positions(chunk)
    prompt_logprobs = [
        logprobs_of(row, int(chunk.tokens[position + 1]), params.prompt_logprobs or 0)
        for position, row in zip(scored, islice(logits, len(scored)), strict=True)
    ]
    if not chunk.sample:
        return ChunkResult(prompt_logprobs=prompt_logprobs)
    tokens: list[int] = []
    logprobs = []
    masks = list(chunk.masks.result()) if chunk.masks else [None] * (chunk.guesses + 1)
    for position in range(chunk.end - chunk.guesses, chunk.end + 1):
        row = next(logits)
        is_reached = masks and tokens == chunk.tokens[chunk.end - chunk.guesses : position].tolist()
        if is_reached and math.isfinite(row.max()):  # Without a token, the engine fails this sequence.
            tokens.append(sample(row, chunk.tokens[:position], chunk.prompt_length, params, masks.pop(0)))
            if params.logprobs is not None:
                logprobs.append(logprobs_of(row, tokens[-1], params.logprobs))
    return ChunkResult(tokens, logprobs, prompt_logprobs)


def load_runner(settings: Settings, model: Model) -> ModelRunner:
    return ModelRunner(load_model(settings, model, "text"), settings, model)


def trial_steps(max_rows: int, max_sequences: int, longest: int, page_tokens: int) -> list[list[range]]:
    """The longest chunk, the most rows over the most sequences, the widest decode step, and the smallest.

    A sequence's range is its rows' places among the pool's tokens, and its context starts with their
    first page. Sequences share pages, as a page for each could take more memory than the step itself.
    """
    sequences = min(max_sequences, max_rows)
    rows = min(max_rows, sequences * longest)
    spread = [(rows + number) // sequences for number in range(sequences)]
    steps = []
    for counts in dict.fromkeys(map(tuple, ([min(max_rows, longest)], spread, [1] * sequences, [1]))):
        spans, start = [], 0
        for count in counts:
            if start % page_tokens + count > longest:
                start += -start % page_tokens
            spans.append(range(start, start := start + count))
        steps.append(spans)
    return steps
