"""Packs a step's scheduled requests into the tensors that the forward pass reads."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.mrope import AXES, MRope
from daybreak_engine.backends.forward_batch import Extents, ForwardBatch, ImageRows
from daybreak_engine.scheduler.step import ScheduledRequest

_ALIGNMENT = 128  # In int32 values. Accelerators' kernels expect aligned arguments.


class InputBuffers:
    """Holds a step's token ids, positions, page table and state slots in buffers that are allocated once.

    Their addresses never change, so a captured graph can be replayed on new inputs. All are parts of one
    int32 buffer, which is filled on the host and reaches the device in one copy. A row is one token of the
    batch.

    `max_pages` is the most pages of one request. `state` is the KV cache's tensors by name. `is_host` says
    that the model runs on the CPU, so that no copy is needed.
    """

    def __init__(
        self,
        max_rows: int,
        max_sequences: int,
        max_pages: int,
        state: Mapping[str, Tensor],
        device: torch.device,
        is_host: bool,
        mrope: MRope | None = None,
    ) -> None:
        self._state, self._device, self._mrope = state, device, mrope
        shapes = {
            "tokens": (max_rows,),
            "positions": (max_rows,),
            "mrope_positions": (max_rows if mrope else 0, AXES),
            "row_starts": (max_sequences + 1,),
            "slots": (max_sequences,),
            # The page table is last, so that the copy to the device can stop after the rows in use.
            "page_table": (max_sequences, max_pages),
        }
        sizes = [math.prod(shape) + -math.prod(shape) % _ALIGNMENT for shape in shapes.values()]
        self._table_start = sum(sizes[:-1])
        self._staged = torch.zeros(sum(sizes), dtype=torch.int32)
        self._buffer = self._staged if is_host else self._staged.to(device, copy=True)

        def cut(buffer: Tensor) -> dict[str, Tensor]:
            parts = zip(shapes.items(), buffer.split(sizes), strict=True)
            return {name: part[: math.prod(shape)].view(shape) for (name, shape), part in parts}

        self._tensors = cut(self._buffer)
        self._host = {name: tensor.numpy() for name, tensor in cut(self._staged).items()}
        self._lengths = np.zeros(max_sequences, np.int32)
        self._fills = 0

    def fill(self, scheduled_requests: Sequence[ScheduledRequest]) -> None:
        """Write the inputs of a step into the buffers, and copy them to the device."""
        self._fills += 1
        host, row = self._host, 0
        max_pages = host["page_table"].shape[1]
        for index, scheduled in enumerate(scheduled_requests):
            rows = slice(row, row + scheduled.end - scheduled.start)
            host["tokens"][rows] = scheduled.tokens[scheduled.start : scheduled.end]
            host["positions"][rows] = np.arange(scheduled.start, scheduled.end)
            if self._mrope:
                assert len(scheduled.grids) >= len(scheduled.images), (
                    "An image's rotary positions need its grid"
                )
                host["mrope_positions"][rows] = self._mrope(scheduled.start, scheduled.end, scheduled.grids)
            host["row_starts"][index + 1] = row = rows.stop
            pages = scheduled.pages[:max_pages]
            host["page_table"][index, : len(pages)] = pages
            host["slots"][index] = scheduled.slot or 0
            self._lengths[index] = scheduled.end
        if self._buffer is not self._staged:
            used = self._table_start + len(scheduled_requests) * max_pages
            self._buffer[:used].copy_(self._staged[:used])

    def batch(self, rows: int, sequences: int, images: ImageRows | None = None) -> ForwardBatch:
        """Return a `ForwardBatch` over the first `rows` tokens and `sequences` requests in the buffers.

        Its token ids, positions, page table and slots are views of the buffers, so they show what `fill`
        wrote last. `images`, from `image_rows`, is not buffered and belongs to one step.
        """
        tensors = self._tensors
        return ForwardBatch(
            tokens=tensors["tokens"][:rows],
            positions=tensors["positions"][:rows],
            row_starts=tensors["row_starts"][: sequences + 1],
            page_table=tensors["page_table"][:sequences],
            slots=tensors["slots"][:sequences],
            state=self._state,
            images=images,
            extents=Extents(self._host["row_starts"][: sequences + 1], self._lengths[:sequences]),
            mrope_positions=tensors["mrope_positions"][:rows] if self._mrope else None,
            step_number=lambda: self._fills,
        )

    def image_rows(self, scheduled_requests: Sequence[ScheduledRequest]) -> ImageRows | None:
        """Return the batch indices of the step's image placeholder tokens, with their embeddings.

        Return None if the step has no such token.
        """
        rows, embeddings, first_row = [], [], 0
        for scheduled in scheduled_requests:
            for image in scheduled.images:
                inside = slice(*np.searchsorted(image.positions, [scheduled.start, scheduled.end]))
                if inside.stop > inside.start:
                    rows.append(image.positions[inside] - scheduled.start + first_row)
                    embeddings.append(image.rows[inside])
            first_row += scheduled.end - scheduled.start
        if not rows:
            return None
        return ImageRows(
            *(torch.from_numpy(np.concatenate(parts)).to(self._device) for parts in (rows, embeddings))
        )
