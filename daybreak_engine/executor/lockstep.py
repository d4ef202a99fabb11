"""Makes data-parallel replicas start their steps together, as expert parallelism across them requires."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass

from daybreak_engine.executor.rank_socket import Message
from daybreak_engine.executor.world import World

# How long a round waits for a recently busy replica that is still processing its last step's output.
ROUND_WAIT_SECONDS = 0.02


@dataclass
class _Entry:
    send: Callable[[], Future[Message]]
    future: Future[Message] | None = None


class Lockstep:
    """Makes data-parallel replicas start their steps at the same time, in rounds.

    Under expert parallelism, each replica's step needs the MoE experts on the other replicas' ranks. So all
    ranks take part in every round. The ranks of a replica that has no step only compute their experts for the
    other replicas' tokens. Up to `max_rounds` rounds are in flight.
    """

    def __init__(self, world: World, max_rounds: int) -> None:
        self._world, self._changed = world, threading.Condition()
        self._entries: dict[int, _Entry] = {}
        self._max_rounds = max_rounds
        self._in_flight: deque[list[Future[Message]]] = deque(maxlen=self._max_rounds)
        # The replicas that had a step in each recent round.
        self._recent_replicas: deque[set[int]] = deque(maxlen=2)

    def enter(self, replica: int, send: Callable[[], Future[Message]]) -> Future[Message]:
        """Wait until the next round of the replicas' steps starts, and return a future of this step's result.

        Each data-parallel replica calls this from its own engine thread, with its index as `replica`. `send`
        sends the step to that replica's ranks, and is called when the round starts, possibly on another
        replica's thread. A round waits only for recently busy replicas, for up to ROUND_WAIT_SECONDS, and
        then starts without them.
        """
        with self._changed:
            entry = self._entries[replica] = _Entry(send)
            self._changed.notify_all()
            while not entry.future:
                self._changed.wait_for(lambda: entry.future or self._has_room())
                self._changed.wait_for(lambda: entry.future or self._has_everyone(), ROUND_WAIT_SECONDS)
                if not entry.future:
                    self._start()
            return entry.future

    def between_rounds(self) -> AbstractContextManager[object]:
        """Return a context in which no round starts, for sending a replica's ranks any other collective work.

        All the ranks then get that work in the same order relative to the rounds, and so cannot deadlock.
        """
        return self._changed

    def _has_room(self) -> bool:
        rounds = self._in_flight
        return len(rounds) < self._max_rounds or all(future.done() for future in rounds[0])

    def _has_everyone(self) -> bool:
        return all(replicas <= self._entries.keys() for replicas in self._recent_replicas)

    def _start(self) -> None:
        config, futures = self._world.config, []
        for rank in range(config.world_size):
            if config.coordinates(rank).replica not in self._entries:
                self._world.tell(rank, {"do": "assist"})
        for entry in self._entries.values():
            entry.future = entry.send()
            entry.future.add_done_callback(self._wake)
            futures.append(entry.future)
        self._in_flight.append(futures)
        self._recent_replicas.append(set(self._entries))
        self._entries = {}
        self._changed.notify_all()

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()
