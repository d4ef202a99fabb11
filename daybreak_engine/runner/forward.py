"""Runs a model's forward pass on one rank, and moves activations between pipeline stages."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from daybreak_engine.backends import Backend
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.distributed.placement import Placement
from daybreak_engine.models.base import IntermediateTensors, LanguageModel

_MAX_TENSORS = 256  # In one message between stages.


class PipelineStage:
    """Runs this rank's layers, and exchanges activations with the previous and next pipeline stages.

    Without pipeline parallelism the only stage is both the first and the last, and nothing is sent.
    """

    def __init__(self, network: LanguageModel, ops: Backend, placement: Placement) -> None:
        self._network, self._ops, self._placement = network, ops, placement
        self.compute_logits, self.is_last = network.compute_logits, placement.is_last
        # The widths of the tensors in a message. They never change, so they are sent only before the first.
        self._received_widths: list[int] = []
        self._has_sent_widths = False

    def forward(self, batch: ForwardBatch, output_rows: NDArray[np.int32] | None = None) -> Tensor:
        """Run this stage's layers on the batch. On the last stage, return the final hidden states.

        `output_rows` lists the batch indices, in ascending order, of the tokens whose hidden states are
        needed. None means all tokens. An earlier pipeline stage sends its activations to the next stage, and
        returns a placeholder tensor.
        """
        num_rows, indices = len(batch.tokens), None
        if self.is_last and output_rows is not None and len(output_rows) < num_rows:
            indices = self._ops.staging.upload(output_rows)
        received = None if self._placement.is_first else self._receive(num_rows)
        output = self._network.forward(batch, received, indices)
        return self._send(output) if isinstance(output, IntermediateTensors) else output

    def _send(self, intermediate: IntermediateTensors) -> Tensor:
        """Send the residual stream and any sparse-attention top-k indices to the next pipeline stage.

        They travel side by side in one float32 matrix. The returned tensor is only a placeholder.
        """
        stages, (residual, topk_indices) = self._placement.stages, intermediate
        parts = [residual[0][:, :0] if topk_indices is None else topk_indices, *residual]

        def send(*parts: Tensor) -> Tensor:
            if not self._has_sent_widths:
                widths = [part.shape[1] for part in parts] + [-1] * (_MAX_TENSORS - len(parts))
                stages.send(parts[0].new_tensor(widths, dtype=torch.int32), stages.rank_in_group + 1)
                self._has_sent_widths = True
            message = torch.cat([part.float() for part in parts], dim=1)  # float32 holds positions exactly.
            stages.send(message, stages.rank_in_group + 1)
            return message[:, :1]

        return self._ops.in_torch(send, *parts)

    def _receive(self, num_rows: int) -> IntermediateTensors:
        stages, device = self._placement.stages, self._ops.device

        def receive() -> Tensor:
            if not self._received_widths:
                widths = torch.empty(_MAX_TENSORS, dtype=torch.int32, device=device)
                stages.receive(widths, stages.rank_in_group - 1)
                self._received_widths = [width for width in widths.tolist() if width >= 0]
            message = torch.empty(num_rows, sum(self._received_widths), device=device)
            return stages.receive(message, stages.rank_in_group - 1)

        message = self._ops.in_torch(receive)
        topk_indices, *residual = message.split_with_sizes(self._received_widths, dim=1)
        return IntermediateTensors(
            residual, self._ops.in_torch(Tensor.int, topk_indices) if topk_indices.shape[1] else None
        )
