"""Presents the ranks of one data-parallel replica to the engine as a single `Runner`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count

import numpy as np

from daybreak_core.settings import Settings
from daybreak_engine.executor import step_messages as steps
from daybreak_engine.executor.lockstep import Lockstep
from daybreak_engine.executor.rank_socket import Message, encode
from daybreak_engine.executor.replica_kv import ReplicaKV
from daybreak_engine.executor.world import World
from daybreak_engine.scheduler.step import (
    GrammarBitmask,
    RunnerLost,
    RunnerOutput,
    RunnerUsage,
    ScheduledRequest,
)
from kvstore.keys import BLOCK_TOKENS


class ReplicaRunner:
    """Implements `Runner` in the worker process, by forwarding each call to the ranks of one replica."""

    def __init__(self, world: World, replica: int, lockstep: Lockstep | None) -> None:
        self.world, self._replica, self._lockstep, config = world, replica, lockstep, world.config
        self._ranks = config.groups(lambda coordinates: coordinates.replica)[replica]
        self._sampler = self._ranks[-config.tp_size]
        self._bitmask_numbers = count()
        info = [world.info[rank] for rank in self._ranks]
        first = info[0]
        self.fingerprint = bytes.fromhex(first["fingerprint"])
        self.device: str = first["device"].partition(":")[0]
        self.backend: str = first["backend"]
        self.fallbacks: Sequence[str] = list(dict.fromkeys(name for f in info for name in f["fallbacks"]))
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
        ranks = [self.world.usage[rank] for rank in self._ranks]
        stages = [usage for usage in ranks if len(usage.layers)] or ranks[:1]
        return RunnerUsage(
            max(usage.memory_bytes for usage in ranks),
            max(usage.device_bytes or 0 for usage in ranks) or None,
            np.concatenate([stage.layers for stage in stages]),
            np.concatenate([stage.expert_tokens for stage in stages]),
        )

    def start(self, scheduled_requests: Sequence[ScheduledRequest]) -> Callable[[], list[RunnerOutput]]:
        """Send a step to the ranks, and return a function that waits for its outputs.

        In a pipeline, long prefill chunks are split into microbatches, so that the stages overlap. With
        expert parallelism across replicas, this call blocks until the step's round starts (see `Lockstep`).
        """
        microbatches = [
            steps.split_into_microbatches(scheduled, self.depth) for scheduled in scheduled_requests
        ]
        futures = []
        for turn in range(max(map(len, microbatches))):
            send = partial(self._send_step, [each[turn] for each in microbatches if turn < len(each)])
            futures.append(self._lockstep.enter(self._replica, send) if self._lockstep else send())

        def results() -> list[RunnerOutput]:
            turns = [map(steps.read_result, future.result()["results"]) for future in futures]
            return [
                steps.merge_microbatches([next(turn) for turn in turns[: len(each)]]) for each in microbatches
            ]

        return results

    def _send_step(self, scheduled_requests: Sequence[ScheduledRequest]) -> Future[Message]:
        """Send one microbatch to every rank, and return the future of the sampling rank's reply.

        Only the first pipeline stage gets image embeddings, and only the sampling rank gets what sampling
        needs.
        """

        def message(embeds: bool, samples: bool) -> Message:
            return {
                "do": "step",
                "requests": [
                    steps.write_scheduled_request(c, embeds=embeds, samples=samples)
                    for c in scheduled_requests
                ],
            }

        tensor = self.world.config.tp_size
        for embeds, ranks in ((True, self._ranks[:tensor]), (False, self._ranks[tensor:])):
            if others := [rank for rank in ranks if rank != self._sampler]:
                data = encode(message(embeds, False))
                for rank in others:
                    self.world.tell(rank, data)
        results = self.world.ask(self._sampler, message(self.depth == 1, True))
        for scheduled in scheduled_requests:
            if scheduled.grammar_bitmask:
                scheduled.grammar_bitmask.add_done_callback(
                    partial(self._send_bitmask, next(self._bitmask_numbers))
                )
        return results

    def _send_bitmask(self, number: int, grammar_bitmask: Future[GrammarBitmask]) -> None:
        """Send a request's finished grammar bitmask to the rank that samples.

        `number` identifies the request: the worker and the rank both count the requests that need a bitmask,
        in the order of the step messages. If computing the bitmask failed, an empty one is sent, so that the
        rank does not wait for ever.
        """
        rows = np.empty((0, 0), np.uint8) if grammar_bitmask.exception() else grammar_bitmask.result()
        self.world.tell(self._sampler, {"do": "grammar_bitmask", "number": number, "rows": rows})


def start_replicas(settings: Settings, on_lost: Callable[[RunnerLost], object]) -> list[ReplicaRunner]:
    """Start all of a worker's ranks, wait until they have loaded, and return a runner for each replica.

    `on_lost` is called from another thread if a rank later dies or stops answering. A failure during start-up
    raises SetupError instead.
    """
    world = World(settings, on_lost)
    lockstep = Lockstep(world) if world.config.exchanges_tokens else None
    return [ReplicaRunner(world, replica, lockstep) for replica in range(world.config.dp_size)]
