"""Taking rows to the replicas that hold their experts, and the results back.

Replicas run different steps, or none. So each exchange begins by saying which layer each wants. The
lowest goes first, and a replica that wants another, or has finished, serves it with no rows of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from daybreak_engine.distributed.collectives import Group


@dataclass(frozen=True)
class HeldExperts:
    compute: Callable[[Tensor, Tensor, Tensor], Tensor]  # From rows, shares and the model's expert ids.
    width: int
    active: int
    by_replica: list[range]  # The experts of this rank's counterpart in each replica.


class ExpertExchange:
    def __init__(self, replicas: Group, device: torch.device) -> None:
        self._replicas, self._device = replicas, device
        self._layers: list[HeldExperts] = []

    def add(self, layer: HeldExperts) -> int:
        self._layers.append(layer)
        return len(self._layers) - 1

    def start(self, number: int, x: Tensor, shares: Tensor, chosen: Tensor) -> Callable[[], Tensor]:
        """A row travels once to a replica, however many of its experts are there."""
        rows = [
            ((chosen >= held.start) & (chosen < held.stop)).any(1).nonzero()[:, 0]
            for held in self._layers[number].by_replica
        ]
        sent = [len(each) for each in rows]
        received = self._await_turn(number, sent)
        message = torch.cat([x, shares, chosen.float()], dim=1)[torch.cat(rows)]
        arrival = self._replicas.start_swap(message, sent, received)

        def finish() -> Tensor:
            out = torch.zeros_like(x)
            results = self._serve(number, arrival(), sent, received).split(sent)
            for each, result in zip(rows, results, strict=True):
                out[each] += result
            return out

        return finish

    def assist(self) -> None:
        """Serve the other replicas until all have finished their steps."""
        self._await_turn(len(self._layers), [0] * self._replicas.size)

    def _await_turn(self, number: int, sent: list[int]) -> list[int]:
        """How many rows will come from each replica."""
        nothing = [0] * self._replicas.size
        while True:
            own = torch.tensor([[number, count] for count in sent], dtype=torch.int32, device=self._device)
            wishes = self._replicas.swap(own).tolist()
            turn = min(wanted for wanted, _ in wishes)
            received = [count if wanted == turn else 0 for wanted, count in wishes]
            if turn == number:
                return received
            layer = self._layers[turn]
            empty = torch.empty(0, layer.width + 2 * layer.active, device=self._device)
            self._serve(turn, self._replicas.start_swap(empty, nothing, received)(), nothing, received)

    def _serve(self, number: int, message: Tensor, sent: list[int], received: list[int]) -> Tensor:
        layer = self._layers[number]
        x, shares, chosen = message.split([layer.width, layer.active, layer.active], dim=1)
        results = layer.compute(x, shares.contiguous(), chosen.int()) if len(x) else x
        return self._replicas.start_swap(results, received, sent)()
