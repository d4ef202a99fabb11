"""A forward pass over the layers that a rank holds: all of them, or one stage of a pipeline."""

import torch
from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.backends.forward_batch import Batch
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.layers.context import Context, Residual
from daybreak_engine.layers.context_parallel import split_batch
from daybreak_engine.models.base import LanguageModel

_MOST_PARTS = 256


class Stage:
    def __init__(self, network: LanguageModel, ops: Backend, placement: Placement) -> None:
        self._network, self._ops, self._placement = network, ops, placement
        self.logits, self.is_last = network.logits, placement.is_last
        # Those of the selection and the residual's parts. They never change, so they are sent once.
        self._widths_in: list[int] = []
        self._has_sent_widths = False

    def forward(self, batch: Batch) -> Tensor:
        """Update the batch's state. The last stage gives the rows from which `logits` can go on."""
        network, placement = self._network, self._placement
        context = Context(batch, network.rotary(batch) if network.rotary else None)
        if placement.context.size > 1:
            context.batch, context.held = split_batch(self._ops, placement.context, batch)
        residual = network.embed(batch) if placement.is_first else self._receive(len(batch.tokens), context)
        for number in placement.layers or range(network.depth):
            residual = network.layer(number, residual, context)
        return network.finish(residual) if self.is_last else self._send(residual, context)

    def _send(self, residual: Residual, context: Context) -> Tensor:
        stages, selection = self._placement.stages, context.selection
        parts = [residual[0][:, :0] if selection is None else selection, *residual]

        def send(*parts: Tensor) -> Tensor:
            if not self._has_sent_widths:
                widths = [part.shape[1] for part in parts] + [-1] * (_MOST_PARTS - len(parts))
                stages.send(parts[0].new_tensor(widths, dtype=torch.int32), stages.index + 1)
                self._has_sent_widths = True
            message = torch.cat([part.float() for part in parts], dim=1)  # Exact for any position.
            stages.send(message, stages.index + 1)
            return message[:, :1]

        return self._ops.in_torch(send, *parts)

    def _receive(self, rows: int, context: Context) -> Residual:
        stages, device = self._placement.stages, self._ops.device

        def receive() -> Tensor:
            if not self._widths_in:
                widths = torch.empty(_MOST_PARTS, dtype=torch.int32, device=device)
                self._widths_in = [n for n in stages.receive(widths, stages.index - 1).tolist() if n >= 0]
            return stages.receive(torch.empty(rows, sum(self._widths_in), device=device), stages.index - 1)

        message = self._ops.in_torch(receive)
        selection, *residual = message.split_with_sizes(self._widths_in, dim=1)
        if selection.shape[1]:
            context.selection = self._ops.in_torch(Tensor.int, selection)
        return residual
