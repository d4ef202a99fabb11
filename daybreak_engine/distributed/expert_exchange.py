"""Dispatches tokens to the data-parallel replicas that hold their experts, and combines the results.

Replicas run different steps, or none, so they may not be at the same MoE layer. Each exchange therefore
starts with an all-to-all in which every replica announces its layer. The lowest layer goes first. A replica
that is at another layer, or has finished its step, computes its experts for that layer without sending tokens
of its own.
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
        """Register an MoE layer, and return its number for `start`."""
        self._layers.append(layer)
        return len(self._layers) - 1

    def start(self, number: int, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Callable[[], Tensor]:
        """Start dispatching layer `number`'s tokens `x`, and return a function that combines the results.

        A token is sent once to a replica, however many of its experts are there.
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
        """Compute this rank's experts for the other replicas, until all of them have finished their steps."""
        self._await_turn(len(self._layers), [0] * self._replicas.size)

    def _await_turn(self, number: int, sent: list[int]) -> list[int]:
        """Serve other replicas' earlier layers until layer `number` is due.

        Return how many tokens each replica will send for it.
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
        """Run the local experts on received tokens, and return the results for this rank's own tokens."""
        layer = self._layers[number]
        x, topk_weights, topk_ids = message.split([layer.width, layer.active, layer.active], dim=1)
        results = layer.compute(x, topk_weights.contiguous(), topk_ids.int()) if len(x) else x
        return self._replicas.start_all_to_all(results, received, sent)()
