"""Which share of a model a rank holds, and what a model asks of the parallel widths."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from daybreak_engine.distributed.collectives import Group
from daybreak_engine.distributed.expert_exchange import ExpertExchange

# Shares go to the tensor ranks, but KV heads only to those that hold the same tokens. Experts are either
# spread whole, over replicas too, or each is sliced.
Among = Literal["tensor", "kv", "experts", "expert slices"]


@dataclass(frozen=True)
class Placement:
    """By default, the whole model."""

    tensor: Group = field(default_factory=Group)
    context: Group = field(default_factory=Group)  # Neighbouring tensor ranks, which take turns with pages.
    stages: Group = field(default_factory=Group)
    layers: range | None = None  # This stage's. None for all.
    spreads_experts: bool = False  # Ranks hold whole experts, and not a slice of each.
    replicas: Group = field(default_factory=Group)  # Those that the experts are spread over.
    exchange: ExpertExchange | None = None

    @property
    def is_first(self) -> bool:
        return self.stages.index == 0

    @property
    def is_last(self) -> bool:
        return self.stages.index == self.stages.size - 1

    @property
    def samples(self) -> bool:
        return self.is_last and self.tensor.index == 0

    def place(self, among: Among) -> tuple[int, int]:
        """This rank's number, and how many there are."""
        index, size = self.tensor.index, self.tensor.size
        if among == "kv":
            return index // self.context.size, size // self.context.size
        if among == "experts":
            spread = self.replicas.index * size + index, self.replicas.size * size
            return spread if self.spreads_experts else (0, 1)
        return (0, 1) if among == "expert slices" and self.spreads_experts else (index, size)


@dataclass(frozen=True)
class Division:
    """Something that is shared out, and the rule for it."""

    count: int
    what: str
    among: Among = "tensor"
    # If set, shares are multiples of the first of these that leaves no rank empty, and may be unequal.
    units: tuple[int, ...] = ()

    def allows(self, ranks: int) -> bool:
        if ranks == 1 or self.units:
            return ranks == 1 or self._unit(ranks) is not None
        return self.count % ranks == 0 or (self.among == "kv" and ranks % self.count == 0)

    def shares(self, ranks: int) -> list[range]:
        if ranks > self.count:  # Several ranks hold each KV head.
            return [range(first := rank * self.count // ranks, first + 1) for rank in range(ranks)]
        unit = self._unit(ranks) or 1
        bounds = [self.count // unit * rank // ranks * unit for rank in range(ranks)]
        return [range(*pair) for pair in pairwise([*bounds, self.count])]

    def _unit(self, ranks: int) -> int | None:
        return next((unit for unit in self.units if self.count // unit >= ranks), None)


def scaled(share: range, size: int) -> range:
    """From a share of heads to the share of their channels."""
    return range(share.start * size, share.stop * size)
