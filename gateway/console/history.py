"""Keeps the data of the console's charts: the last 15 minutes, in intervals of a few seconds."""

import bisect
import itertools
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from daybreak_core.chat.messages import Json

INTERVAL_SECONDS = 5
MAX_INTERVALS = 180
INTERVALS_PER_MINUTE = 60 // INTERVAL_SECONDS
# The values kept of each latency in an interval. With more requests, percentiles come from a uniform sample.
SAMPLE_SIZE = 100


@dataclass
class _Reservoir:
    """Keeps a uniform random sample of at most `SAMPLE_SIZE` of the values that it is given."""

    values: list[float] = field(default_factory=list)
    seen: int = 0

    def add(self, value: float | None) -> None:
        if value is None:
            return
        self.seen += 1
        if len(self.values) < SAMPLE_SIZE:
            self.values.append(value)
        elif (index := random.randrange(self.seen)) < SAMPLE_SIZE:
            self.values[index] = value

    def merge(self, other: Self) -> None:
        """Become a uniform sample of the values that either reservoir was given."""
        seen = self.seen + other.seen
        drawn = random.sample(range(seen), min(seen, SAMPLE_SIZE))
        num_own = sum(index < self.seen for index in drawn)
        self.values = random.sample(self.values, num_own) + random.sample(other.values, len(drawn) - num_own)
        self.seen = seen


@dataclass
class Interval:
    """Holds the latencies and token counts of one 5-second interval of the console's charts."""

    number: int
    first_token: _Reservoir = field(default_factory=_Reservoir)
    per_token: _Reservoir = field(default_factory=_Reservoir)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: float = 0
    figures: Json | None = None  # Cached once the interval is over.


class ChartHistory:
    """Accumulates latencies and token counts in 5-second intervals, for the web console's charts.

    Every `now` argument is in seconds on a monotonic clock. No background timer runs, so an idle gateway does
    no work here.
    """

    def __init__(self, now: float) -> None:
        self._intervals = deque([Interval(int(now // INTERVAL_SECONDS))], MAX_INTERVALS)
        self._begun_at = now

    def record_request(
        self, now: float, first_token: float | None, per_token: float | None, prompt: int, cached: int
    ) -> None:
        """Add a finished request's latencies and prompt size to the current chart interval.

        `first_token` is the time to first token and `per_token` the mean inter-token latency, in seconds, or
        None if unknown. `prompt` counts the prompt tokens, and `cached` those found in the prefix cache.
        """
        interval = self._interval(now)
        interval.first_token.add(first_token)
        interval.per_token.add(per_token)
        interval.prompt_tokens += prompt
        interval.cached_tokens += cached

    def record_tokens(self, now: float, count: float) -> None:
        """Add `count` generated tokens to the current interval."""
        self._interval(now).reply_tokens += count

    def take(self) -> list[Interval]:
        """Remove and return all that has been recorded, for another process to `merge`."""
        taken = list(self._intervals)
        self._intervals = deque([Interval(taken[-1].number)], MAX_INTERVALS)
        return taken

    def merge(self, now: float, intervals: Sequence[Interval]) -> None:
        """Add what `take` returned in another process of this host, at the times when it was recorded."""
        newest = self._interval(now).number
        for other in intervals:
            if (age := newest - other.number) < len(self._intervals):
                own = self._intervals[-1 - age]
                own.first_token.merge(other.first_token)
                own.per_token.merge(other.per_token)
                own.prompt_tokens += other.prompt_tokens
                own.cached_tokens += other.cached_tokens
                own.reply_tokens += other.reply_tokens
                own.figures = None

    def describe(self, now: float) -> Json:
        """Return the chart data: throughput, prefix cache hit rate and latency percentiles over time.

        "points" has these statistics for each finished interval of "step" seconds, and "minute" has them for
        the last minute as a whole. Idle intervals at the start are left out as long as a minute of points
        remains, and a shorter history is padded at the start with empty points. A statistic that has no data
        is absent.
        """
        self._interval(now)
        *over, current = self._intervals
        for interval in over:
            interval.figures = interval.figures or _figures([interval], INTERVAL_SECONDS)
        quiet = len(list(itertools.takewhile(lambda s: not (s.reply_tokens or s.prompt_tokens), over)))
        points = [
            interval.figures for interval in over[min(quiet, max(len(over) - INTERVALS_PER_MINUTE - 1, 0)) :]
        ]
        minute = [*over[-INTERVALS_PER_MINUTE:], current]
        seconds = now - max(minute[0].number * INTERVAL_SECONDS, self._begun_at)
        return {
            "step": INTERVAL_SECONDS,
            "points": [{}] * (INTERVALS_PER_MINUTE + 1 - len(points)) + points,
            "minute": _figures(minute, max(seconds, 1)),
        }

    def _interval(self, now: float) -> Interval:
        """Return the chart interval that contains the time `now`, creating it and any idle ones before it.

        Intervals beyond the newest MAX_INTERVALS are dropped. `now` must not be earlier than in a previous
        call.
        """
        number = int(now // INTERVAL_SECONDS)
        first_new = max(self._intervals[-1].number + 1, number - MAX_INTERVALS + 1)
        self._intervals.extend(map(Interval, range(first_new, number + 1)))
        return self._intervals[-1]


def _figures(intervals: Sequence[Interval], seconds: float) -> Json:
    """Return throughput, prefix cache hit rate and latency percentiles over intervals that span `seconds`."""
    figures = {"tokens_per_second": sum(interval.reply_tokens for interval in intervals) / seconds}
    if prompt_tokens := sum(interval.prompt_tokens for interval in intervals):
        figures["hit_rate"] = sum(interval.cached_tokens for interval in intervals) / prompt_tokens
    figures |= _percentiles("first_token", [interval.first_token for interval in intervals])
    figures |= _percentiles("per_token", [interval.per_token for interval in intervals])
    return {name: round(value, 5) for name, value in figures.items()}


def _percentiles(name: str, samples: Sequence[_Reservoir]) -> dict[str, float]:
    """Return the p50 and p95 of the latencies in `samples`, under the keys `{name}_p50` and `{name}_p95`.

    Uses the nearest-rank method. A reservoir keeps only some of its requests' values, so each value is
    weighted by the number of requests that it represents. Returns an empty dict if there are no values.
    """
    weighted = sorted((value, s.seen / len(s.values)) for s in samples for value in s.values)
    if not weighted:
        return {}
    ranks = list(itertools.accumulate(weight for _, weight in weighted))
    return {f"{name}_p{p}": weighted[bisect.bisect_left(ranks, ranks[-1] * p / 100)][0] for p in (50, 95)}
