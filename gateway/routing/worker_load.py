"""What this gateway knows of each worker's load and speed, from its own calls and their answers."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from daybreak.v1.sequence_pb2 import Load
from daybreak_core.mesh.membership import Member

# A worker that was slow once is not avoided for ever.
RATE_LIFETIME_SECONDS = 300.0


@dataclass(slots=True)
class Gauge:
    calls: int = 0
    replies: int = 0  # The calls that are past their prompts.
    last_turn: int = 0  # 0: it has had none.
    kv_is_full: bool = False
    # Prompt tokens a second, or 0 if that is not known.
    rate: float = 0
    rate_expires_at: float = 0
    # When it will have computed the prompts that it has, those of other gateways too.
    free_at: float = 0


class Gauges:
    def __init__(self) -> None:
        self.of: dict[str, Gauge] = defaultdict(Gauge)
        self._turns = itertools.count(1)

    def keep(self, ids: Collection[str]) -> None:
        for gone in self.of.keys() - ids:
            del self.of[gone]

    @contextlib.contextmanager
    def busy(self, member: Member, seconds: float = 0) -> Iterator[Callable[[Load, bool], None]]:
        """One call, whose prompt should take `seconds`. It gives a function for the worker's reports,
        which is also told whether the prompt is done.

        Enter it with no `await` after the choice, or a burst of requests all choose the same worker.
        """
        gauge, is_replying = self.of[member.id], False

        def note(load: Load, is_done: bool) -> None:
            nonlocal seconds, is_replying
            gauge.replies += is_done - is_replying
            is_replying = is_done
            now, seconds = time.monotonic(), 0 if is_done else seconds
            if rate := load.prompt_tokens_a_second:
                gauge.rate, gauge.rate_expires_at = rate, now + RATE_LIFETIME_SECONDS
            if rate or is_done:
                gauge.free_at = now + load.queued_tokens / rate if rate else 0

        gauge.calls += 1
        gauge.last_turn = next(self._turns)
        gauge.free_at = max(gauge.free_at, time.monotonic()) + seconds
        try:
            yield note
        finally:
            gauge.calls -= 1
            gauge.replies -= is_replying
            gauge.free_at -= seconds
            # Without a call, nothing would tell that it has room again.
            gauge.kv_is_full &= gauge.calls > 0
