"""Runs the scheduler's chunks through the model. See `engine.step.Runner` for the contract."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from engine.capacity import plan_capacity
from engine.inputs import StepInputs
from engine.loading import LoadedModel, load_model
from engine.pools import StatePools, slot_bytes, token_bytes
from engine.sampler import Logits, logprobs_of, sample
from engine.step import Chunk, ChunkResult
from families.description import Model
from kvstore.keys import BLOCK_TOKENS
from mesh.settings import Settings

# Scoring a prompt needs every row's logits. They are made this many rows at a time.
LOGIT_ROWS = 64
# Steps with guesses come in many shapes, and Python's share shrinks as they grow.
MOST_RECORDED_GUESSERS = 4


class ModelRunner:
    def __init__(self, loaded: LoadedModel, settings: Settings, model: Model) -> None:
        self._network, self._ops, self._eager = loaded.network, loaded.ops, settings.enforce_eager
        ops, layout, dtype = loaded.ops, model.architecture.state, loaded.numerics.kv_dtype
        self.fingerprint = loaded.fingerprint
        self.device, self.backend = str(ops.device), ops.name
        self.fallbacks: Sequence[str] = ops.fallbacks
        self.page_tokens = ops.page_tokens
        self.block_bytes, self.snapshot_bytes = BLOCK_TOKENS * token_bytes(layout, dtype), slot_bytes(layout)

        longest = -(-model.max_model_len // self.page_tokens)
        capacity = plan_capacity(settings, ops.device, self.block_bytes, self.snapshot_bytes, longest)
        self.num_pages, self.num_slots = capacity.pages, capacity.slots
        self._pools = StatePools(layout, dtype, capacity.pages, capacity.slots, ops.device)
        sequences = settings.max_num_seqs
        self._inputs = StepInputs(
            settings.max_num_batched_tokens, sequences, longest, self._pools.tensors, ops.device
        )
        self._logits = torch.empty(
            max(sequences, LOGIT_ROWS), model.architecture.vocab_size, device=ops.device
        )
        self._decode_steps: dict[tuple[int, int], Callable[[], None]] = {}

    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        logits = self.logits(chunks)
        return [_settle(chunk, logits) for chunk in chunks]

    def logits(self, chunks: Sequence[Chunk]) -> Iterator[Logits]:
        """Compute the step. Gives a row for each position to score or sample from, valid until the next."""
        self._inputs.fill(chunks)
        rows, images = sum(chunk.end - chunk.start for chunk in chunks), self._inputs.image_rows(chunks)
        wanted = _rows_to_predict(chunks)
        drawn = sum(chunk.guesses + 1 for chunk in chunks if chunk.sample)
        is_common = rows == len(chunks) or (len(chunks) <= MOST_RECORDED_GUESSERS and rows <= LOGIT_ROWS)
        if rows == drawn == len(wanted) and is_common and images is None and not self._eager:
            return iter(self._decode(rows, len(chunks)).cpu().numpy())
        return self._predict(self._network.forward(self._inputs.batch(rows, len(chunks), images)), wanted)

    def _decode(self, rows: int, sequences: int) -> Tensor:
        """A step that draws from every row. It is recorded the first time that it has this shape."""
        out = self._logits[:rows]
        if replay := self._decode_steps.get((rows, sequences)):
            replay()
        else:
            network, batch = self._network, self._inputs.batch(rows, sequences)
            self._decode_steps[rows, sequences] = self._ops.record(
                lambda: self._ops.copy(network.logits(network.forward(batch)), out)
            )
        return out

    def _predict(self, hidden: Tensor, rows: list[int]) -> Iterator[Logits]:
        for first in range(0, len(rows), LOGIT_ROWS):
            indices = torch.tensor(
                rows[first : first + LOGIT_ROWS], dtype=torch.int32, device=self._ops.device
            )
            yield from self._network.logits(self._ops.take_rows(hidden, indices)).cpu().numpy()

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        return self._pools.read_block(page, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        self._pools.write_block(page, data)

    def read_slot(self, slot: int) -> bytes:
        return self._pools.read_slot(slot)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._pools.write_slot(slot, data)

    def copy_slot(self, source: int, target: int) -> None:
        self._pools.copy_slot(source, target)

    def clear_slot(self, slot: int) -> None:
        self._pools.clear_slot(slot)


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
    for position in range(chunk.end - chunk.guesses, chunk.end + 1):
        row = next(logits)
        if tokens == chunk.tokens[chunk.end - chunk.guesses : position].tolist():
            tokens.append(sample(row, chunk.tokens[:position], chunk.prompt_length, params))
            if params.logprobs is not None:
                logprobs.append(logprobs_of(row, tokens[-1], params.logprobs))
    return ChunkResult(tokens, logprobs, prompt_logprobs)


def load_runner(settings: Settings, model: Model) -> ModelRunner:
    return ModelRunner(load_model(settings, model, "text"), settings, model)
