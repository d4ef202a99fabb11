"""Presents the ranks of one data-parallel replica to the engine as a single `Runner`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext

import numpy as np
from msgspec.structs import replace

from daybreak_core.settings import Settings
from daybreak_engine.executor.lockstep import Lockstep
from daybreak_engine.executor.rank_socket import Message, encode, struct_of
from daybreak_engine.executor.replica_kv import ReplicaKV
from daybreak_engine.executor.world import World
from daybreak_engine.scheduler.step import (
    GrammarBitmask,
    ImageEmbeddings,
    RunnerLost,
    RunnerOutput,
    RunnerUsage,
    SchedulerOutput,
    max_steps_in_flight,
)
from kvstore.keys import BLOCK_TOKENS


class ReplicaRunner:
    """Implements `Runner` in the worker process, by forwarding each call to the ranks of one replica."""

    def __init__(self, world: World, replica: int, lockstep: Lockstep | None) -> None:
        self.world, self._replica, self._lockstep, config = world, replica, lockstep, world.config
        self._ranks = config.groups(lambda coordinates: coordinates.replica)[replica]
        # Every rank of the last pipeline stage samples the same tokens, and the first of them reports them.
        self._first_stage, self._last_stage = self._ranks[: config.tp_size], self._ranks[-config.tp_size :]
        info = [world.info[rank] for rank in self._ranks]
        first = info[0]
        self.fingerprint = bytes.fromhex(first["fingerprint"])
        self.device: str = first["device"].partition(":")[0]
        self.backend: str = first["backend"]
        self.fallbacks: Sequence[str] = list(dict.fromkeys(name for f in info for name in f["fallbacks"]))
        self.is_asynchronous: bool = first["is_asynchronous"]
        self.page_tokens: int = first["page_tokens"]
        self.num_pages: int = min(f["num_pages"] for f in info)
        self.num_slots: int = min((f["num_slots"] for f in info if f["slot_spans"]), default=0)
        self.block_bytes: int = BLOCK_TOKENS * first["token_bytes"]
        self.state_checkpoint_bytes: int = first["slot_bytes"]
        self.kv = ReplicaKV(world, self._ranks)
        self.ranks, self.depth = len(self._ranks), config.pp_size

    @property
    def communication_seconds(self) -> float:
        return sum(self.world.waited[rank] for rank in self._ranks) / len(self._ranks)

    def progress(self) -> int:
        """Return a counter that grows while this replica's ranks compute, so the watchdog can detect a hang.

        It is the sum of their `kernel_progress`, as of their last pings. With expert parallelism across
        replicas, a step also waits for the other replicas' ranks, so their work counts too.
        """
        ranks = range(self.world.config.world_size) if self._lockstep else self._ranks
        return sum(self.world.progress[rank] for rank in ranks)

    def usage(self) -> RunnerUsage:
        replies = [self.world.ask(rank, {"do": "usage"}) for rank in self._ranks]
        ranks = [RunnerUsage(**reply.result()["usage"]) for reply in replies]
        stages = [usage for usage in ranks if len(usage.layers)] or ranks[:1]
        return RunnerUsage(
            max(usage.memory_bytes for usage in ranks),
            max(usage.device_bytes or 0 for usage in ranks) or None,
            np.concatenate([stage.layers for stage in stages]),
            np.concatenate([stage.expert_tokens for stage in stages]),
        )

    def start(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        """Send a step to the ranks, and return a function that waits for its output.

        With expert parallelism across replicas, this call blocks until the step's round starts (see
        `Lockstep`).
        """
        # All the ranks get the same bytes, and each knows whether it is the one to reply.
        number, reply = self.world.expect_reply()
        data = later_stages = encode({"do": "step", "id": number, "step": step})
        if self.depth > 1 and any(chunk.images for chunk in step.chunks):
            later_stages = encode({"do": "step", "id": number, "step": _without_embeddings(step)})

        def send() -> Future[Message]:
            for rank in self._ranks:
                self.world.tell(rank, data if rank in self._first_stage else later_stages)
            return reply

        if self._lockstep:
            self._lockstep.enter(self._replica, send)
        else:
            send()
        return lambda: struct_of(reply.result()["output"], RunnerOutput)

    def sample(self, bitmask: GrammarBitmask) -> None:
        data = encode({"do": "sample", "bitmask": bitmask})
        with self._lockstep.between_rounds() if self._lockstep else nullcontext():
            for rank in self._last_stage:
                self.world.tell(rank, data)


def _without_embeddings(step: SchedulerOutput) -> SchedulerOutput:
    """Return `step` for a later pipeline stage, which needs to know only that there are images.

    A step with images is never padded, and all stages must agree on that.
    """
    chunks = [
        replace(chunk, images=[ImageEmbeddings(each.positions, each.rows[:, :0]) for each in chunk.images])
        for chunk in step.chunks
    ]
    return replace(step, chunks=chunks)


def start_replicas(settings: Settings, on_lost: Callable[[RunnerLost], object]) -> list[ReplicaRunner]:
    """Start all of a worker's ranks, wait until they have loaded, and return a runner for each replica.

    `on_lost` is called from another thread if a rank later dies or stops answering. A failure during start-up
    raises SetupError instead.
    """
    world = World(settings, on_lost)
    rounds = max_steps_in_flight(
        world.config.pp_size, world.info[0]["is_asynchronous"], settings.async_scheduling
    )
    lockstep = Lockstep(world, rounds) if world.config.exchanges_tokens else None
    return [ReplicaRunner(world, replica, lockstep) for replica in range(world.config.dp_size)]
