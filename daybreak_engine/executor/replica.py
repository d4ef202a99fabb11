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
    """Implements `Runner` in the worker process, by forwarding each call to the ranks of one replica.

    Each rank holds a shard of every KV block. Reading a block joins the shards, and writing one splits it.
    Each rank executes commands in order, so a write needs no answer, and a freed page may be reused at once.
    """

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

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        ranks, block = self._ranks_holding(block)
        size = self.block_bytes // BLOCK_TOKENS
        return self._read(ranks, "block", [page, block, tokens], size, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        ranks, block = self._ranks_holding(block)
        self._write(ranks, "block", [page, block], data, len(data) * BLOCK_TOKENS // self.block_bytes)

    def read_slot(self, slot: int) -> bytes:
        return self._read(self._ranks, "slot", [slot], self.state_checkpoint_bytes, 1)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._write(self._ranks, "slot", [slot], data, 1)

    def copy_slot(self, source: int, target: int) -> None:
        self._tell_slots("copy_slot", source, target)

    def clear_slot(self, slot: int) -> None:
        self._tell_slots("clear_slot", slot)

    def _tell_slots(self, method: str, *arguments: int) -> None:
        for rank in self._ranks:
            if self.world.info[rank]["slot_spans"]:
                self.world.tell(rank, {"do": method, "arguments": arguments})

    def _ranks_holding(self, block: int) -> tuple[list[int], int]:
        """Return the ranks that store a page's `block`-th KV block, and the block's index on those ranks.

        Decode context parallelism divides each page's blocks among the ranks. Without it, the result is all
        the replica's ranks, and `block` unchanged.
        """
        width = self.world.config.dcp_size
        turn, block = divmod(block, self.page_tokens // width // BLOCK_TOKENS)
        return self._ranks[turn::width], block

    def _read(self, ranks: list[int], kind: str, arguments: list[int], size: int, scale: int) -> bytes:
        """Read a KV block or a recurrent state from `ranks`, and join their shards into one byte string.

        `kind` is "block" or "slot", and `arguments` go to each rank's `read_block` or `read_slot`. For a
        block, `size` is the bytes per token and `scale` the number of tokens. For a slot, `size` is its bytes
        and `scale` is 1. A shard that several ranks hold is taken from the first of them.
        """
        stored, asked, covered = bytearray(size * scale), [], set[int]()
        for rank in ranks:
            spans = self.world.info[rank][f"{kind}_spans"]
            if starts := {start for start, _ in spans} - covered:
                covered |= starts
                asked.append((spans, self.world.ask(rank, {"do": f"read_{kind}", "arguments": arguments})))
        for spans, future in reversed(asked):
            data = future.result()["data"].data
            for start, stop in spans:
                length = (stop - start) * scale
                stored[start * scale : stop * scale], data = data[:length], data[length:]
        return bytes(stored)

    def _write(
        self, ranks: list[int], kind: str, arguments: list[int], data: bytes | memoryview, scale: int
    ) -> None:
        """Split `data`, a KV block or a recurrent state, into shards, and send each of `ranks` its shard.

        `kind` is "block" or "slot", and `arguments` go to each rank's `write_block` or `write_slot`. `scale`
        is the number of tokens in a block, or 1 for a slot.
        """
        stored = np.frombuffer(data, np.uint8)
        for rank in ranks:
            if spans := self.world.info[rank][f"{kind}_spans"]:
                own = np.concatenate([stored[start * scale : stop * scale] for start, stop in spans])
                self.world.tell(rank, {"do": f"write_{kind}", "arguments": [*arguments, own]})


def start_replicas(settings: Settings, on_lost: Callable[[RunnerLost], object]) -> list[ReplicaRunner]:
    """Start all of a worker's ranks, wait until they have loaded, and return a runner for each replica.

    `on_lost` is called from another thread if a rank later dies or stops answering. A failure during start-up
    raises SetupError instead.
    """
    world = World(settings, on_lost)
    lockstep = Lockstep(world) if world.config.exchanges_tokens else None
    return [ReplicaRunner(world, replica, lockstep) for replica in range(world.config.dp_size)]
