"""The fixed buffers that describe a step to the model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.batch import Batch, ImageRows
from engine.step import Chunk


class StepInputs:
    def __init__(
        self,
        max_rows: int,
        max_sequences: int,
        max_pages: int,
        state: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        self._state, self._device = state, device
        self._host = {
            "tokens": np.zeros(max_rows, np.int32),
            "positions": np.zeros(max_rows, np.int32),
            "row_starts": np.zeros(max_sequences + 1, np.int32),
            "page_table": np.zeros((max_sequences, max_pages), np.int32),
            "slots": np.zeros(max_sequences, np.int32),
        }
        # On the CPU these share the arrays' memory.
        self._tensors = {name: torch.from_numpy(array).to(device) for name, array in self._host.items()}

    def fill(self, chunks: Sequence[Chunk]) -> None:
        host, row = self._host, 0
        for sequence, chunk in enumerate(chunks):
            rows = slice(row, row + chunk.end - chunk.start)
            host["tokens"][rows] = chunk.tokens[chunk.start : chunk.end]
            host["positions"][rows] = np.arange(chunk.start, chunk.end)
            host["row_starts"][sequence + 1] = row = rows.stop
            pages = chunk.pages[: host["page_table"].shape[1]]
            host["page_table"][sequence, : len(pages)] = pages
            host["slots"][sequence] = chunk.slot or 0
        if self._device.type != "cpu":
            for name, tensor in self._tensors.items():
                tensor.copy_(torch.from_numpy(host[name]))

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
