"""Describes which shard of a model a rank holds, and the rules by which a model's dimensions are sharded."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from daybreak_engine.distributed.collectives import GroupCoordinator
from daybreak_engine.distributed.expert_exchange import ExpertExchange

# The ranks among which a dimension is sharded. "tensor" is the tensor-parallel ranks. "kv" is the same with
# each decode context parallel group counted once, because its ranks hold the same KV heads for different
# tokens. With expert parallelism, whole "experts" are divided among the tensor-parallel ranks of all
# replicas. Without it, each expert is cut into "expert slices" among the tensor-parallel ranks.
Among = Literal["tensor", "kv", "experts", "expert slices"]


@dataclass(frozen=True)
class Placement:
    """Holds one rank's process groups and its range of layers.

    The default is one rank with the whole model.
    """

    tensor: GroupCoordinator = field(default_factory=GroupCoordinator)
    # The decode context parallel group: neighbouring tensor-parallel ranks that divide each sequence's
    # KV cache among them by token.
    context: GroupCoordinator = field(default_factory=GroupCoordinator)
    stages: GroupCoordinator = field(default_factory=GroupCoordinator)
    layers: range | None = None  # This pipeline stage's layers. None means all of them.
    expert_parallel: bool = False  # Expert parallelism: ranks hold whole experts, and not a slice of each.
    # This rank and its counterparts in the replicas among which experts are divided.
    replicas: GroupCoordinator = field(default_factory=GroupCoordinator)
    exchange: ExpertExchange | None = None

    @property
    def is_first(self) -> bool:
        """Whether this rank is in the first pipeline stage."""
        return self.stages.rank_in_group == 0

    @property
    def is_last(self) -> bool:
        """Whether this rank is in the last pipeline stage."""
        return self.stages.rank_in_group == self.stages.size - 1

    @property
    def samples(self) -> bool:
        """Whether this rank reports sampled tokens. Of the last stage's ranks, only the first does."""
        return self.is_last and self.tensor.rank_in_group == 0

    def shard_of(self, among: Among) -> tuple[int, int]:
        """Return (this rank's shard index, number of shards) for one kind of sharded dimension.

        `among` is the kind: "tensor" for ordinary tensor parallelism, "kv" for KV heads, "experts" for whole
        experts under expert parallelism, or "expert slices" for the channels within each expert. The result
        is (0, 1) for "experts" without expert parallelism, and for "expert slices" with it.
        """
        index, size = self.tensor.rank_in_group, self.tensor.size
        if among == "kv":
            return index // self.context.size, size // self.context.size
        if among == "experts":
            spread = self.replicas.rank_in_group * size + index, self.replicas.size * size
            return spread if self.expert_parallel else (0, 1)
        return (0, 1) if among == "expert slices" and self.expert_parallel else (index, size)


@dataclass(frozen=True)
class ShardedDimension:
    """Describes a dimension of a model that is sharded among ranks, such as its attention heads.

    `count` is the dimension's size, and `what` names it in error messages.
    """

    count: int
    what: str
    among: Among = "tensor"
    # If set, shards may be unequal. They are multiples of the first of these units that leaves no rank empty,
    # and the last shard also takes any remainder. If empty, the dimension must divide evenly, except that KV
    # heads may instead be replicated evenly.
    units: tuple[int, ...] = ()

    def allows(self, ranks: int) -> bool:
        """Return whether the dimension can be sharded among this many ranks."""
        if ranks == 1 or self.units:
            return ranks == 1 or self._unit(ranks) is not None
        return self.count % ranks == 0 or (self.among == "kv" and ranks % self.count == 0)

    def shards(self, ranks: int) -> list[range]:
        """Return the range of the dimension that each of this many ranks holds.

        With more ranks than `count`, each rank holds one item, and several ranks hold the same one. This does
        not check that `allows(ranks)` is true.
        """
        if ranks > self.count:  # Each KV head is replicated on several ranks.
            return [range(first := rank * self.count // ranks, first + 1) for rank in range(ranks)]
        unit = self._unit(ranks) or 1
        bounds = [self.count // unit * rank // ranks * unit for rank in range(ranks)]
        return [range(*pair) for pair in pairwise([*bounds, self.count])]

    def _unit(self, ranks: int) -> int | None:
        return next((unit for unit in self.units if self.count // unit >= ranks), None)


def heads_to_channels(share: range, size: int) -> range:
    """Convert a range of heads to the range of their channels, given `size` channels per head."""
    return range(share.start * size, share.stop * size)
