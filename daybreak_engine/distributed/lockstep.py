"""Replicas that hold each other's experts take their steps together."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from daybreak_engine.distributed.rank_socket import Message
from daybreak_engine.distributed.world import World

# How long a round waits for a busy replica that is still settling its last step.
GATHER_SECONDS = 0.02


@dataclass
class _Entry:
    send: Callable[[], Future[Message]]
    future: Future[Message] | None = None


class Rounds:
    """In each round, every rank either runs its replica's step or only serves the others."""

    def __init__(self, world: World) -> None:
        self._world, self._changed = world, threading.Condition()
        self._entries: dict[int, _Entry] = {}
        self._in_flight: deque[list[Future[Message]]] = deque(maxlen=world.grid.stages)
        self._lately: deque[set[int]] = deque(maxlen=2)  # Who had a step.

    def enter(self, replica: int, send: Callable[[], Future[Message]]) -> Future[Message]:
        """From a replica's own thread. `send` gives the step to its ranks."""
        with self._changed:
            entry = self._entries[replica] = _Entry(send)
            self._changed.notify_all()
            while not entry.future:
                self._changed.wait_for(lambda: entry.future or self._has_room())
                self._changed.wait_for(lambda: entry.future or self._has_everyone(), GATHER_SECONDS)
                if not entry.future:
                    self._start()
            return entry.future

    def _has_room(self) -> bool:
        rounds = self._in_flight
        return len(rounds) < self._world.grid.stages or all(future.done() for future in rounds[0])

    def _has_everyone(self) -> bool:
        return all(replicas <= self._entries.keys() for replicas in self._lately)

    def _start(self) -> None:
        grid, futures = self._world.grid, []
        for rank in range(grid.size):
            if grid.seat(rank).replica not in self._entries:
                self._world.tell(rank, {"do": "assist"})
        for entry in self._entries.values():
            entry.future = entry.send()
            entry.future.add_done_callback(self._wake)
            futures.append(entry.future)
        self._in_flight.append(futures)
        self._lately.append(set(self._entries))
        self._entries = {}
        self._changed.notify_all()

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()
