"""The ranks that hold one copy of the state, as one `daybreak_engine.scheduler.step.Runner`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count

import numpy as np

from daybreak_core.settings import Settings
from daybreak_engine.distributed import step_messages as steps
from daybreak_engine.distributed.lockstep import Rounds
from daybreak_engine.distributed.rank_socket import Message, encode
from daybreak_engine.distributed.world import World
from daybreak_engine.scheduler.step import Chunk, ChunkResult, Masks, RunnerLost, Usage
from kvstore.keys import BLOCK_TOKENS


class ReplicaRunner:
    """Each rank obeys in order, so writes need no answer, and a freed page may be reused at once."""

    def __init__(self, world: World, replica: int, rounds: Rounds | None) -> None:
        self.world, self._replica, self._rounds, grid = world, replica, rounds, world.grid
        self._ranks = grid.groups(lambda seat: seat.replica)[replica]
        self._sampler = self._ranks[-grid.tensor]
        self._mask_numbers = count()
        facts = [world.facts[rank] for rank in self._ranks]
        first = facts[0]
        self.fingerprint = bytes.fromhex(first["fingerprint"])
        self.device: str = first["device"].partition(":")[0]
        self.backend: str = first["backend"]
        self.fallbacks: Sequence[str] = list(dict.fromkeys(name for f in facts for name in f["fallbacks"]))
        self.page_tokens: int = first["page_tokens"]
        self.num_pages: int = min(f["num_pages"] for f in facts)
        self.num_slots: int = min((f["num_slots"] for f in facts if f["slot_spans"]), default=0)
        self.block_bytes: int = BLOCK_TOKENS * first["token_bytes"]
        self.snapshot_bytes: int = first["slot_bytes"]
        self.ranks, self.depth = len(self._ranks), grid.stages

    @property
    def communication_seconds(self) -> float:
        return sum(self.world.waited[rank] for rank in self._ranks) / len(self._ranks)

    def progress(self) -> int:
        """Return a number that grows while any rank that this replica's step may wait for computes."""
        ranks = range(self.world.grid.size) if self._rounds else self._ranks
        return sum(self.world.progress[rank] for rank in ranks)

    def usage(self) -> Usage:
        ranks = [self.world.usage[rank] for rank in self._ranks]
        stages = [usage for usage in ranks if len(usage.layers)] or ranks[:1]
        return Usage(
            max(usage.memory_bytes for usage in ranks),
            max(usage.device_bytes or 0 for usage in ranks) or None,
            np.concatenate([stage.layers for stage in stages]),
            np.concatenate([stage.expert_tokens for stage in stages]),
        )

    def start(self, chunks: Sequence[Chunk]) -> Callable[[], list[ChunkResult]]:
        pieces = [steps.cut(chunk, self.depth) for chunk in chunks]
        futures = []
        for turn in range(max(map(len, pieces))):
            send = partial(self._send_step, [each[turn] for each in pieces if turn < len(each)])
            futures.append(self._rounds.enter(self._replica, send) if self._rounds else send())

        def results() -> list[ChunkResult]:
            turns = [map(steps.read_result, future.result()["results"]) for future in futures]
            return [steps.joined([next(turn) for turn in turns[: len(each)]]) for each in pieces]

        return results

    def _send_step(self, chunks: Sequence[Chunk]) -> Future[Message]:
        def message(embeds: bool, samples: bool) -> Message:
            return {
                "do": "step",
                "chunks": [steps.write_chunk(c, embeds=embeds, samples=samples) for c in chunks],
            }

        tensor = self.world.grid.tensor
        for embeds, ranks in ((True, self._ranks[:tensor]), (False, self._ranks[tensor:])):
            if others := [rank for rank in ranks if rank != self._sampler]:
                data = encode(message(embeds, False))
                for rank in others:
                    self.world.tell(rank, data)
        results = self.world.ask(self._sampler, message(self.depth == 1, True))
        for chunk in chunks:
            if chunk.masks:
                chunk.masks.add_done_callback(partial(self._send_masks, next(self._mask_numbers)))
        return results

    def _send_masks(self, number: int, masks: Future[Masks]) -> None:
        """The rank numbers its chunks with masks in the same order. It must not be left waiting."""
        rows = np.empty((0, 0), np.uint8) if masks.exception() else masks.result()
        self.world.tell(self._sampler, {"do": "masks", "number": number, "rows": rows})

    def read_block(self, page: int, block: int, tokens: int) -> bytes:
        ranks, block = self._holders(block)
        size = self.block_bytes // BLOCK_TOKENS
        return self._read(ranks, "block", [page, block, tokens], size, tokens)

    def write_block(self, page: int, block: int, data: bytes | memoryview) -> None:
        ranks, block = self._holders(block)
        self._write(ranks, "block", [page, block], data, len(data) * BLOCK_TOKENS // self.block_bytes)

    def read_slot(self, slot: int) -> bytes:
        return self._read(self._ranks, "slot", [slot], self.snapshot_bytes, 1)

    def write_slot(self, slot: int, data: bytes | memoryview) -> None:
        self._write(self._ranks, "slot", [slot], data, 1)

    def copy_slot(self, source: int, target: int) -> None:
        self._tell_slots("copy_slot", source, target)

    def clear_slot(self, slot: int) -> None:
        self._tell_slots("clear_slot", slot)

    def _tell_slots(self, method: str, *arguments: int) -> None:
        for rank in self._ranks:
            if self.world.facts[rank]["slot_spans"]:
                self.world.tell(rank, {"do": method, "arguments": arguments})

    def _holders(self, block: int) -> tuple[list[int], int]:
        """The ranks that hold one block of a page, and its number in their own page."""
        width = self.world.grid.context
        turn, block = divmod(block, self.page_tokens // width // BLOCK_TOKENS)
        return self._ranks[turn::width], block

    def _read(self, ranks: list[int], kind: str, arguments: list[int], size: int, scale: int) -> bytes:
        """What several ranks hold is read from the first."""
        stored, asked, covered = bytearray(size * scale), [], set[int]()
        for rank in ranks:
            spans = self.world.facts[rank][f"{kind}_spans"]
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
        stored = np.frombuffer(data, np.uint8)
        for rank in ranks:
            if spans := self.world.facts[rank][f"{kind}_spans"]:
                own = np.concatenate([stored[start * scale : stop * scale] for start, stop in spans])
                self.world.tell(rank, {"do": f"write_{kind}", "arguments": [*arguments, own]})


def start_replicas(settings: Settings, on_lost: Callable[[RunnerLost], object]) -> list[ReplicaRunner]:
    world = World(settings, on_lost)
    rounds = Rounds(world) if world.grid.exchanges else None
    return [ReplicaRunner(world, replica, rounds) for replica in range(world.grid.replicas)]
