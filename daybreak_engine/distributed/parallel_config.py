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
class ParallelConfig:
    """Holds a worker's parallel sizes, and maps rank numbers to coordinates and hosts.

    Tensor-parallel ranks have consecutive numbers, because they communicate the most. Pipeline stages come
    next, and then data-parallel replicas. Decode context parallelism adds no ranks: it divides the
    tensor-parallel ones into groups.
    """

    dp_size: int
    pp_size: int
    tp_size: int
    dcp_size: int
    expert_parallel: bool
    nnodes: int

    @classmethod
    def of(cls, settings: Settings) -> "ParallelConfig":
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
    def world_size(self) -> int:
        """The total number of ranks."""
        return self.dp_size * self.pp_size * self.tp_size

    @property
    def exchanges_tokens(self) -> bool:
        """Whether experts are divided among data-parallel replicas, which must then exchange tokens."""
        return self.expert_parallel and self.dp_size > 1

    def coordinates(self, rank: int) -> RankCoordinates:
        return RankCoordinates(*divmod(rank // self.tp_size, self.pp_size), rank % self.tp_size)

    def ranks_on(self, node: int) -> range:
        """Return the ranks that run on the host with this --node-rank."""
        return range(node * self.world_size // self.nnodes, (node + 1) * self.world_size // self.nnodes)

    def groups(self, key: Callable[[RankCoordinates], Hashable]) -> list[list[int]]:
        """Partition the ranks into groups whose coordinates have the same `key`."""
        groups: dict[Hashable, list[int]] = {}
        for rank in range(self.world_size):
            groups.setdefault(key(self.coordinates(rank)), []).append(rank)
        return list(groups.values())

    def _check(self, settings: Settings) -> None:
        if self.tp_size % self.dcp_size:
            raise SetupError(
                f"--decode-context-parallel-size {self.dcp_size} shares pages among tensor ranks, so it must "
                f"divide --tensor-parallel-size, which is {self.tp_size}. Make that a multiple of it."
            )
        if self.expert_parallel and self.tp_size * self.dp_size == 1:
            raise SetupError(
                "--enable-expert-parallel has no ranks to spread the experts over. "
                "Add --tensor-parallel-size or --data-parallel-size."
            )
        if self.world_size % self.nnodes:
            raise SetupError(
                f"--nnodes is {self.nnodes}, which does not divide the {self.world_size} ranks. "
                "Their number is the product of --tensor-parallel-size, --pipeline-parallel-size and "
                "--data-parallel-size."
            )
        if settings.node_rank >= self.nnodes:
            raise SetupError(
                f"--node-rank is {settings.node_rank}, but with --nnodes {self.nnodes} it runs from 0 to "
                f"{self.nnodes - 1}."
            )


def check_hosts(settings: Settings) -> None:
    """Raise SetupError if the flags for a multi-host worker, such as --nnodes, are incomplete or conflict.

    Inconsistent parallel sizes raise it too, as in `ParallelConfig.of`.
    """
    if ParallelConfig.of(settings).nnodes == 1:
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
