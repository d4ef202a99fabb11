"""The fixed buffers that describe a step to the model."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from daybreak_core.architectures.mrope import AXES, GridPlaces
from daybreak_engine.backends.forward_batch import Batch, Extents, ImageRows
from daybreak_engine.scheduler.step import Chunk

_ALIGNMENT = 128  # In int32 values. Accelerators' kernels expect aligned arguments.


class StepInputs:
    def __init__(
        self,
        max_rows: int,
        max_sequences: int,
        max_pages: int,
        state: Mapping[str, Tensor],
        device: torch.device,
        is_host: bool,
        places: GridPlaces | None = None,
    ) -> None:
        self._state, self._device, self._places = state, device, places
        shapes = {
            "tokens": (max_rows,),
            "positions": (max_rows,),
            "places": (max_rows if places else 0, AXES),
            "row_starts": (max_sequences + 1,),
            "slots": (max_sequences,),
            "page_table": (max_sequences, max_pages),  # Last, so that one copy can stop at the rows in use.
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

    def fill(self, chunks: Sequence[Chunk]) -> None:
        self._fills += 1
        host, row = self._host, 0
        max_pages = host["page_table"].shape[1]
        for sequence, chunk in enumerate(chunks):
            rows = slice(row, row + chunk.end - chunk.start)
            host["tokens"][rows] = chunk.tokens[chunk.start : chunk.end]
            host["positions"][rows] = np.arange(chunk.start, chunk.end)
            if self._places:
                assert len(chunk.grids) >= len(chunk.images), "An image's rotary positions need its grid"
                host["places"][rows] = self._places(chunk.start, chunk.end, chunk.grids)
            host["row_starts"][sequence + 1] = row = rows.stop
            pages = chunk.pages[:max_pages]
            host["page_table"][sequence, : len(pages)] = pages
            host["slots"][sequence] = chunk.slot or 0
            self._lengths[sequence] = chunk.end
        if self._buffer is not self._staged:
            used = self._table_start + len(chunks) * max_pages
            self._buffer[:used].copy_(self._staged[:used])

    def batch(self, rows: int, sequences: int, images: ImageRows | None = None) -> Batch:
        """Views of the buffers, which show whatever was filled in last."""
        tensors = self._tensors
        return Batch(
            tokens=tensors["tokens"][:rows],
            positions=tensors["positions"][:rows],
            row_starts=tensors["row_starts"][: sequences + 1],
            page_table=tensors["page_table"][:sequences],
            slots=tensors["slots"][:sequences],
            state=self._state,
            images=images,
            extents=Extents(self._host["row_starts"][: sequences + 1], self._lengths[:sequences]),
            places=tensors["places"][:rows] if self._places else None,
            step_number=lambda: self._fills,
        )

    def image_rows(self, chunks: Sequence[Chunk]) -> ImageRows | None:
        rows, embeddings, first_row = [], [], 0
        for chunk in chunks:
            for image in chunk.images:
                inside = slice(*np.searchsorted(image.positions, [chunk.start, chunk.end]))
                if inside.stop > inside.start:
                    rows.append(image.positions[inside] - chunk.start + first_row)
                    embeddings.append(image.rows[inside])
            first_row += chunk.end - chunk.start
        if not rows:
            return None
        return ImageRows(
            *(torch.from_numpy(np.concatenate(parts)).to(self._device) for parts in (rows, embeddings))
        )
