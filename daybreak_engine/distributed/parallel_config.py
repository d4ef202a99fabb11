"""Holds a worker's parallel sizes, numbers its ranks, and checks that the sizes are consistent."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings


class RankCoordinates(NamedTuple):
    """Locates a rank by its data-parallel replica, its pipeline stage and its tensor-parallel index."""

    replica: int
    stage: int
    tensor: int


@dataclass(frozen=True)
class Grid:
    """Holds a worker's parallel sizes, and maps rank numbers to coordinates and hosts.

    Tensor-parallel ranks have consecutive numbers, because they communicate the most. Pipeline stages come
    next, and then data-parallel replicas. Decode context parallelism adds no ranks: it divides the
    tensor-parallel ones into groups.
    """

    replicas: int
    stages: int
    tensor: int
    context: int
    spreads_experts: bool
    nodes: int

    @classmethod
    def of(cls, settings: Settings) -> "Grid":
        """Return the settings' parallel config, or raise SetupError if its sizes are inconsistent."""
        config = cls(
            settings.data_parallel_size,
            settings.pipeline_parallel_size,
            settings.tensor_parallel_size,
            settings.decode_context_parallel_size,
            settings.enable_expert_parallel,
            settings.nnodes,
        )
        config._check(settings)
        return config

    @property
    def size(self) -> int:
        """The total number of ranks."""
        return self.replicas * self.stages * self.tensor

    @property
    def exchanges(self) -> bool:
        """Whether experts are divided among data-parallel replicas, which must then exchange tokens."""
        return self.spreads_experts and self.replicas > 1

    def seat(self, rank: int) -> RankCoordinates:
        return RankCoordinates(*divmod(rank // self.tensor, self.stages), rank % self.tensor)

    def ranks_on(self, node: int) -> range:
        """Return the ranks that run on the host with this --node-rank."""
        return range(node * self.size // self.nodes, (node + 1) * self.size // self.nodes)

    def groups(self, key: Callable[[RankCoordinates], Hashable]) -> list[list[int]]:
        """Partition the ranks into groups whose coordinates have the same `key`."""
        groups: dict[Hashable, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(key(self.seat(rank)), []).append(rank)
        return list(groups.values())

    def _check(self, settings: Settings) -> None:
        if self.tensor % self.context:
            raise SetupError(
                f"--decode-context-parallel-size {self.context} shares pages among tensor ranks, so it must "
                f"divide --tensor-parallel-size, which is {self.tensor}. Make that a multiple of it."
            )
        if self.spreads_experts and self.tensor * self.replicas == 1:
            raise SetupError(
                "--enable-expert-parallel has no ranks to spread the experts over. "
                "Add --tensor-parallel-size or --data-parallel-size."
            )
        if self.size % self.nodes:
            raise SetupError(
                f"--nnodes is {self.nodes}, which does not divide the {self.size} ranks. Their number is the "
                "product of --tensor-parallel-size, --pipeline-parallel-size and --data-parallel-size."
            )
        if settings.node_rank >= self.nodes:
            raise SetupError(
                f"--node-rank is {settings.node_rank}, but with --nnodes {self.nodes} it runs from 0 to "
                f"{self.nodes - 1}."
            )


def check_hosts(settings: Settings) -> None:
    """Raise SetupError if the flags for running one worker on several hosts are incomplete or misplaced."""
    if Grid.of(settings).nodes == 1:
        if (settings.master_addr, settings.master_port) != (Settings.master_addr, Settings.master_port):
            raise SetupError(
                "--master-addr and --master-port are for several hosts. Add --nnodes, or leave them out."
            )
    elif not settings.mesh_token:
        raise SetupError(
            "With --nnodes, give every host the same --mesh-token, by which they know each other."
        )
    elif not (settings.node_rank or settings.role or (settings.prefill_workers, settings.decode) == (0, 1)):
        raise SetupError(
            "--nnodes spreads one worker over the hosts, and this mesh has several. "
            "Add --prefill 0, or start each worker by itself with --role."
        )
