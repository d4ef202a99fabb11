"""Decides when a simulated card runs each step, from the times at which its ranks launched the step.

Each rank appends its launches to a file of its own. The schedule follows from those files alone, so all ranks
and a benchmark compute the same one, and no thread has to play the card.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_LAUNCH = struct.Struct("dii")  # `time.monotonic()`, which all processes share, then sequences and tokens.


class Step(NamedTuple):
    """Holds one step's times on the card, by `time.monotonic()`, and its batch size with any padding."""

    start: float
    end: float
    sequences: int
    tokens: int


class StepLog:
    """Reads the steps of one worker's card, whose files are in `folder`.

    A step starts once every rank has launched it and the previous step has ended.
    """

    def __init__(self, folder: Path, ranks: int, step_seconds: float) -> None:
        folder.mkdir(exist_ok=True)
        self._files = [(folder / str(rank)).open("a+b", buffering=0) for rank in range(ranks)]
        self._step_seconds, self._last_end = step_seconds, 0.0
        self.num_read = 0

    def __enter__(self) -> "StepLog":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()

    def append(self, rank: int, when: float, sequences: int, tokens: int) -> None:
        self._files[rank].write(_LAUNCH.pack(when, sequences, tokens))

    def read(self) -> Iterator[Step]:
        """Yield the steps that every rank has launched, and that no earlier call has yielded."""
        unread = []
        for file in self._files:
            file.seek(self.num_read * _LAUNCH.size)
            data = file.readall()
            unread.append(_LAUNCH.iter_unpack(data[: len(data) - len(data) % _LAUNCH.size]))
        for launches in zip(*unread, strict=False):  # The slowest rank's launches end first.
            launched, sequences, tokens = max(launches)
            start = max(launched, self._last_end)
            self._last_end = start + self._step_seconds
            self.num_read += 1
            yield Step(start, self._last_end, sequences, tokens)


class Timeline:
    """Launches one rank's steps, and tells any of its threads when they have ended."""

    def __init__(self, folder: Path, rank: int, ranks: int, step_seconds: float) -> None:
        self._log = StepLog(folder, ranks, step_seconds)
        self._rank, self._step_seconds = rank, step_seconds
        self._lock = threading.Lock()
        self._num_launched = 0
        self._ends: deque[float] = deque()  # Of the latest steps that were read. All earlier ones have ended.

    def launch(self, sequences: int, tokens: int) -> int:
        """Enqueue a step, and return how many steps this rank has launched."""
        with self._lock:
            self._log.append(self._rank, time.monotonic(), sequences, tokens)
            self._num_launched += 1
            return self._num_launched

    def remaining(self, steps: int) -> float:
        """Return the seconds until the first `steps` steps have ended, or 0 if they have.

        While a rank has yet to launch one of them, the result is a positive lower bound.
        """
        with self._lock:
            if steps > self._log.num_read:
                self._ends.extend(step.end for step in self._log.read())
            if steps > self._log.num_read:
                return self._step_seconds / 2
            now = time.monotonic()
            while self._ends and self._ends[0] <= now:
                self._ends.popleft()
            later = self._log.num_read - steps
            return self._ends[-1 - later] - now if later < len(self._ends) else 0.0

    def wait(self, steps: int) -> None:
        """Sleep until the first `steps` steps have ended."""
        while seconds := self.remaining(steps):
            time.sleep(seconds)


@dataclass(frozen=True)
class Utilization:
    """Describes how a card spent a period of time."""

    busy_share: float
    mean_sequences: float  # In a step, with any padding.
    longest_idle: float  # In seconds.

    @classmethod
    def of(cls, steps: Sequence[Step], start: float, end: float) -> "Utilization":
        """Summarize the period from `start` to `end`. A step that straddles a bound counts in part."""
        inside = [step for step in steps if step.end > start and step.start < end]
        idle_from, idle_to = [start, *(step.end for step in inside)], [*(step.start for step in inside), end]
        idle = [max(0.0, later - earlier) for earlier, later in zip(idle_from, idle_to, strict=True)]
        sequences = sum(step.sequences for step in inside) / max(1, len(inside))
        return cls(1 - sum(idle) / (end - start), sequences, max(idle))
