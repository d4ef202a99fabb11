"""Keeps the running requests' page tables and last tokens on the device, and builds each step's inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_core.architectures.mrope import AXES, ImageGrid, MRope
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.forward_batch import Extents, ForwardBatch, ImageRows
from daybreak_engine.backends.sampling_inputs import NO_TOKEN, SamplingBatch, SamplingOptions
from daybreak_engine.scheduler.step import (
    PLACEHOLDER,
    Chunk,
    GrammarBitmask,
    ImageEmbeddings,
    Int32s,
    NewRow,
    SchedulerOutput,
    images_between,
)
from daybreak_engine.staging import Staging
from kvstore.keys import BLOCK_TOKENS

_ALIGNMENT = 128  # In int32 values. Accelerators' kernels expect aligned arguments.


class StepShape(NamedTuple):
    """Counts the tokens, sequences and sampled positions of a step."""

    tokens: int
    sequences: int
    samples: int

    @classmethod
    def of(cls, step: SchedulerOutput) -> "StepShape":
        tokens = samples = decoding = step.decoding.shape[1]
        for chunk in step.chunks:
            tokens, samples = tokens + len(chunk.token_ids), samples + chunk.num_samples
        return cls(tokens, decoding + len(step.chunks), samples)

    def padded(self, padding: int) -> "StepShape":
        return StepShape(self.tokens + padding, self.sequences + padding, self.samples + padding)


class PersistentBatch:
    """Holds a row for each running request, and the input buffers that `fill` writes for each step.

    The buffers' addresses never change, so a captured graph can be replayed on new inputs. All but the page
    table are parts of one int32 buffer, which is filled on the host and reaches the device in one copy.
    Nothing here waits for the device, so earlier steps may be in flight.

    `max_pages` is the most pages of one request. `state` is the KV cache's tensors by name. Row `num_rows` is
    an extra one for padding, whose tokens write to the page and the state slot in `spare`. So do the
    tokens that other ranks store under decode context parallelism, for which `context` is this rank's index
    in its group and the group's size.
    """

    def __init__(
        self,
        max_tokens: int,
        num_rows: int,
        max_pages: int,
        state: Mapping[str, Tensor],
        staging: Staging,
        mrope: MRope | None = None,
        spare: tuple[int, int] = (0, 0),
        context: tuple[int, int] = (0, 1),
    ) -> None:
        self._state, self._staging, self._mrope = state, staging, mrope
        self.padding_row, (spare_page, self.spare_slot) = num_rows, spare
        # By row.
        self._page_tables = _zeros(staging, num_rows + 1, max_pages)
        self._page_tables[self.padding_row].fill_(spare_page)
        self._last_samples = np.zeros(num_rows + 1, np.int32)  # An index into `_sampled_tokens`.
        self._num_pages = np.zeros(num_rows + 1, np.int64)
        self._num_pages[self.padding_row] = min(max_pages, 2)  # Enough for the dummies of any graph.
        self._table_versions = np.arange(num_rows + 1)  # No two rows, and no two contents, share a version.
        self._grids: dict[int, Sequence[ImageGrid]] = {}
        self._mrope_offsets = np.zeros(num_rows + 1, np.int32)  # Of a generated token, from its position.
        # By a sequence's index in the step. The page table keeps its contents between steps.
        self._page_table = _zeros(staging, num_rows, max_pages)
        self._context_rank, ranks = context
        self._write_page_table = (
            _zeros(staging, num_rows, max_pages, ranks).fill_(spare_page) if ranks > 1 else None
        )
        self._copied_versions = np.full(num_rows, -1)
        self._lengths = np.zeros(num_rows, np.int32)
        # Indexing by another type releases the GIL, and the step would then wait for the event loop.
        self._rows = np.zeros(num_rows, np.intp)
        shapes = {
            "tokens": (max_tokens,),
            "positions": (max_tokens,),
            "mrope_positions": (max_tokens if mrope else 0, AXES),
            "row_starts": (num_rows + 1,),
            "slots": (num_rows,),
            "placeholder_indices": (num_rows,),
            "placeholder_samples": (num_rows,),
            "sample_rows": (max_tokens,),
            "sample_positions": (max_tokens,),
            "draft_token_ids": (max_tokens,),
        }
        sizes = [math.prod(shape) + -math.prod(shape) % _ALIGNMENT for shape in shapes.values()]
        staged = torch.zeros(sum(sizes), dtype=torch.int32)
        self._staged = staged.numpy()
        self._buffer = _zeros(staging, len(staged)) if isinstance(staging, Accelerator) else None

        def cut(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {name: part[: math.prod(shape)].view(shape) for (name, shape), part in parts}

        self._tensors = cut(staged if self._buffer is None else self._buffer)
        self._host = {name: tensor.numpy() for name, tensor in cut(staged).items()}
        self._indices = np.arange(max(max_tokens, num_rows + 1), dtype=np.int32)
        self._sampled_tokens, self._sampled_rows = _zeros(staging, 0), list[int]()
        self._fills = 0

    def fill(self, step: SchedulerOutput, padding: int = 0) -> None:
        """Apply the step's changes to the rows, and write its inputs, followed by `padding` dummy tokens."""
        self._fills += 1
        self._update_rows(step)
        host, (rows, slots, positions, token_ids) = self._host, step.decoding
        token = sequence = sample = len(rows)
        self._rows[:sequence], host["slots"][:sequence] = rows, slots
        host["tokens"][:token], host["positions"][:token] = token_ids, positions
        host["row_starts"][: sequence + 1] = self._indices[: sequence + 1]
        host["sample_rows"][:sample], host["draft_token_ids"][:sample] = rows, NO_TOKEN
        host["sample_positions"][:sample] = self._lengths[:sequence] = positions + 1
        if self._mrope:
            host["mrope_positions"][:token] = (positions + self._mrope_offsets[rows])[:, None]
        for chunk in step.chunks:
            self._write_chunk(chunk, token, sequence, sample)
            token, sequence, sample = token + len(chunk.token_ids), sequence + 1, sample + chunk.num_samples
        if padding:
            self._write_padding(padding, token, sequence, sample)
        # Only a sequence's first token can be a placeholder.
        placeholders = (host["tokens"][:token] == PLACEHOLDER).nonzero()[0]
        if count := len(placeholders):
            host["placeholder_indices"][:count] = placeholders
            sequences = host["row_starts"][:sequence].searchsorted(placeholders)
            self._last_samples[self._sampled_rows] = self._indices[: len(self._sampled_rows)]
            host["placeholder_samples"][:count] = self._last_samples[self._rows[sequences]]
        if self._buffer is not None:
            self._staging.upload(self._staged, self._buffer)
        if count:
            # A row whose sampling failed has no token. Its result from this step will be discarded.
            sampled = self._sampled_tokens[self._tensors["placeholder_samples"][:count]].clamp_min(0)
            self._tensors["tokens"][self._tensors["placeholder_indices"][:count]] = sampled
        self._refresh_page_table(self._rows[: sequence + padding])

    def keep_sampled_tokens(self, token_ids: Tensor, rows: list[int]) -> None:
        """Note where the step's sampled tokens are on the device, for the placeholders of the next step.

        `rows` is from `sample_rows`. `token_ids` must keep its contents until that step has been filled. A
        placeholder stands for its row's last sample, so none may follow draft tokens, which may be rejected.
        """
        self._sampled_tokens, self._sampled_rows = token_ids, rows

    def sample_rows(self, samples: int) -> list[int]:
        """Return a host copy of the rows of the step's first `samples` sampled positions."""
        rows: list[int] = self._host["sample_rows"][:samples].tolist()
        return rows

    def forward_batch(self, shape: StepShape, images: ImageRows | None = None) -> ForwardBatch:
        """Return a `ForwardBatch` over the first `shape.tokens` tokens and `shape.sequences` sequences.

        Its token ids, positions, page table and slots are views of the buffers, so they show what `fill`
        wrote last. `images`, from `image_rows`, is not buffered and belongs to one step.
        """
        tensors, (tokens, sequences, _), writes = self._tensors, shape, self._write_page_table
        return ForwardBatch(
            tokens=tensors["tokens"][:tokens],
            positions=tensors["positions"][:tokens],
            row_starts=tensors["row_starts"][: sequences + 1],
            page_table=self._page_table[:sequences],
            slots=tensors["slots"][:sequences],
            state=self._state,
            images=images,
            extents=Extents(self._host["row_starts"][: sequences + 1], self._lengths[:sequences]),
            mrope_positions=tensors["mrope_positions"][:tokens] if self._mrope else None,
            write_page_table=None if writes is None else writes[:sequences].flatten(1),
            step_number=lambda: self._fills,
        )

    def sampling_batch(
        self,
        samples: int,
        options: SamplingOptions,
        has_drafts: bool = False,
        masked_samples: Sequence[int] = (),
        bitmask: GrammarBitmask | None = None,
    ) -> SamplingBatch:
        """Return a `SamplingBatch` over the first `samples` sampled positions.

        Its tensors are views of the buffers, except for the grammar's, which belong to one step.
        """
        tensors, bitmasks, bitmask_indices = self._tensors, None, None
        if bitmask is not None:
            indices = np.full(samples, -1, np.int32)
            indices[masked_samples] = self._indices[: len(bitmask)]
            bitmasks, bitmask_indices = self._staging.upload(bitmask), self._staging.upload(indices)
        rows, positions = tensors["sample_rows"][:samples], tensors["sample_positions"][:samples]
        drafts = tensors["draft_token_ids"][:samples] if has_drafts else None
        return SamplingBatch(rows, positions, options, drafts, bitmasks, bitmask_indices)

    def image_rows(self, step: SchedulerOutput) -> ImageRows | None:
        """Return the batch indices of the step's image placeholder tokens, with their embeddings.

        Return None if the step has no such token.
        """
        indices, embeddings, first = [], [], step.decoding.shape[1]
        for chunk in step.chunks:
            for image in chunk.images:
                indices.append(image.positions - chunk.start + first)
                embeddings.append(image.rows)
            first += len(chunk.token_ids)
        if not indices:
            return None
        return ImageRows(*(self._staging.upload(np.concatenate(parts)) for parts in (indices, embeddings)))

    def _update_rows(self, step: SchedulerOutput) -> None:
        if self._mrope:
            for row in step.freed_rows:
                self._grids.pop(row, None)
            for new in step.new_rows:
                self._grids[new.row], end = new.grids, new.prompt_length
                self._mrope_offsets[new.row] = self._mrope(end, end + 1, new.grids)[0, 0] - end
        if step.new_pages.size:
            rows, indices, _ = step.new_pages
            self._num_pages[rows] = indices + 1  # The indices ascend, and a row's last assignment stands.
            self._table_versions[rows] = self._fills * len(self._table_versions) + rows.astype(np.int64)
            device_rows, device_indices, device_pages = self._staging.upload(step.new_pages)
            self._page_tables[device_rows, device_indices] = device_pages

    def _refresh_page_table(self, rows: NDArray[np.intp]) -> None:
        """Make the step's page table list the pages of `rows`, by copying only the rows that differ."""
        versions = self._table_versions[rows]
        stale = (versions != self._copied_versions[: len(rows)]).nonzero()[0]
        if len(stale):
            width = int(self._num_pages[rows[stale]].max())
            targets, sources = self._staging.upload(np.array([stale, rows[stale]]))
            self._page_table[targets, :width] = pages = self._page_tables[sources, :width]
            if self._write_page_table is not None:
                self._write_page_table[targets, :width, self._context_rank] = pages
            # Noted last. If the copy fails, padding must not go on to write into another request's page.
            self._copied_versions[: len(rows)] = versions

    def _write_chunk(self, chunk: Chunk, token: int, sequence: int, sample: int) -> None:
        """Write a chunk into the host's buffers, at the given indices of its first token and sample."""
        host, end = self._host, chunk.end
        tokens, samples = (
            slice(token, token + len(chunk.token_ids)),
            slice(sample, sample + chunk.num_samples),
        )
        host["tokens"][tokens], host["positions"][tokens] = chunk.token_ids, np.arange(chunk.start, end)
        if self._mrope:
            grids = self._grids.get(chunk.row, ())
            assert len(grids) >= len(chunk.images), "An image's rotary positions need its grid"
            host["mrope_positions"][tokens] = self._mrope(chunk.start, end, grids)
        host["row_starts"][sequence + 1], host["slots"][sequence] = tokens.stop, chunk.slot
        self._rows[sequence], self._lengths[sequence] = chunk.row, end
        if chunk.num_samples:
            host["sample_rows"][samples] = chunk.row
            host["sample_positions"][samples] = np.arange(end + 1 - chunk.num_samples, end + 1)
            host["draft_token_ids"][samples] = [*chunk.draft_token_ids, NO_TOKEN]

    def _write_padding(self, count: int, token: int, sequence: int, sample: int) -> None:
        """Write `count` sequences of one dummy token into the host's buffers, from the given indices on."""
        host, positions = self._host, self._indices[:count] % BLOCK_TOKENS
        tokens, sequences, samples = (slice(first, first + count) for first in (token, sequence, sample))
        host["tokens"][tokens], host["positions"][tokens] = 0, positions
        if self._mrope:
            host["mrope_positions"][tokens] = positions[:, None]
        host["row_starts"][1:][sequences] = token + 1 + self._indices[:count]
        host["slots"][sequences], self._lengths[sequences] = self.spare_slot, positions + 1
        self._rows[sequences] = host["sample_rows"][samples] = self.padding_row
        host["sample_positions"][samples] = 0


def _zeros(staging: Staging, *shape: int) -> Tensor:
    """Return an int32 tensor of zeros on the device. On the host, only the parts in use take up memory."""
    if staging.device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, np.int32))
    return torch.zeros(shape, dtype=torch.int32, device=staging.device)


class SequenceSpan(NamedTuple):
    """Describes some tokens of a sequence, for a caller that runs the model without a scheduler."""

    token_ids: Sequence[int] | Int32s  # The tokens to compute.
    start: int  # The position of the first.
    pages: Sequence[int] | Int32s  # The sequence's whole page table.
    slot: int = 0
    images: Sequence[ImageEmbeddings] = ()  # All of the sequence's images, and their grids.
    grids: Sequence[ImageGrid] = ()


def step_of(spans: Sequence[SequenceSpan]) -> SchedulerOutput:
    """Return a step that computes `spans` and samples nothing. It takes the first rows, whoever had them."""
    new_rows, new_pages, chunks = [], [], []
    for row, (token_ids, start, pages, slot, images, grids) in enumerate(spans):
        end = start + len(token_ids)
        new_rows.append(NewRow(row, SamplingParams(0), end, grids=grids))
        new_pages.append(np.array([[row] * len(pages), range(len(pages)), pages], np.int32))
        inside = images_between(images, start, end)
        chunks.append(Chunk(row, slot, start, np.asarray(token_ids, np.int32), images=inside))
    return SchedulerOutput((), new_rows, np.concatenate(new_pages, axis=1), chunks=chunks)
