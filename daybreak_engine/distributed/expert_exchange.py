"""Dispatches tokens to the data-parallel replicas that hold their experts, and combines the results.

Each replica runs its own batch or is idle, so the replicas may not be at the same MoE layer. Each exchange
therefore starts with an all-to-all in which every replica announces its layer, and the lowest announced layer
runs first. A replica that is at a later layer, or has finished its step, still runs its experts of the lowest
layer on the other replicas' tokens, but sends no tokens of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from daybreak_engine.distributed.collectives import GroupCoordinator


@dataclass(frozen=True)
class LocalExperts:
    """Describes the experts of one MoE layer that this rank holds, and how to run them.

    `width` is the size of a token's hidden state, and `active` the number of experts per token.
    """

    # Takes hidden states, top-k weights and global top-k expert ids.
    compute: Callable[[Tensor, Tensor, Tensor], Tensor]
    width: int
    active: int
    by_replica: list[range]  # For each replica, the experts that this rank's counterpart there holds.


class ExpertExchange:
    """Runs MoE layers whose experts are divided among data-parallel replicas, using all-to-all."""

    def __init__(self, replicas: GroupCoordinator, device: torch.device) -> None:
        self._replicas, self._device = replicas, device
        self._layers: list[LocalExperts] = []

    def add(self, layer: LocalExperts) -> int:
        """Register this rank's experts of one MoE layer, and return the layer number to pass to `start`."""
        self._layers.append(layer)
        return len(self._layers) - 1

    def start(self, number: int, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Callable[[], Tensor]:
        """Start sending the tokens `x` to the replicas that hold their experts in MoE layer `number`.

        This first blocks until no replica is at an earlier MoE layer, and meanwhile runs this rank's experts
        of those layers for the other replicas. Return a function that runs the local experts, waits for the
        other replicas, and returns each token's combined expert output. A token is sent to a replica only
        once, even if that replica holds several of the token's experts.
        """
        rows = [
            ((topk_ids >= held.start) & (topk_ids < held.stop)).any(1).nonzero()[:, 0]
            for held in self._layers[number].by_replica
        ]
        sent = [len(each) for each in rows]
        received = self._await_turn(number, sent)
        message = torch.cat([x, topk_weights, topk_ids.float()], dim=1)[torch.cat(rows)]
        arrival = self._replicas.start_all_to_all(message, sent, received)

        def finish() -> Tensor:
            out = torch.zeros_like(x)
            results = self._serve(number, arrival(), sent, received).split(sent)
            for each, result in zip(rows, results, strict=True):
                out[each] += result
            return out

        return finish

    def assist(self) -> None:
        """Run this rank's experts on the other replicas' tokens, until every replica has finished its step.

        A rank calls this when it has no more tokens of its own in the current step.
        """
        self._await_turn(len(self._layers), [0] * self._replicas.size)

    def _await_turn(self, number: int, sent: list[int]) -> list[int]:
        """Wait until no replica is at an MoE layer before layer `number`.

        Meanwhile, run this rank's experts of those earlier layers on the other replicas' tokens. `sent[r]` is
        the number of tokens that this rank will send to replica r for layer `number`. Return the number of
        tokens that it will receive from each replica.
        """
        nothing = [0] * self._replicas.size
        while True:
            own = torch.tensor([[number, count] for count in sent], dtype=torch.int32, device=self._device)
            announced = self._replicas.all_to_all(own).tolist()
            turn = min(wanted for wanted, _ in announced)
            received = [count if wanted == turn else 0 for wanted, count in announced]
            if turn == number:
                return received
            layer = self._layers[turn]
            empty = torch.empty(0, layer.width + 2 * layer.active, device=self._device)
            self._serve(turn, self._replicas.start_all_to_all(empty, nothing, received)(), nothing, received)

    def _serve(self, number: int, message: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Run this rank's experts of layer `number` on the tokens in `message`, and send the outputs back.

        Return the outputs that come back for the tokens that this rank sent. `sent` and `received` are the
        numbers of tokens that this rank dispatched to and received from each replica.
        """
        layer = self._layers[number]
        x, topk_weights, topk_ids = message.split([layer.width, layer.active, layer.active], dim=1)
        results = layer.compute(x, topk_weights.contiguous(), topk_ids.int()) if len(x) else x
        return self._replicas.start_all_to_all(results, received, sent)()
