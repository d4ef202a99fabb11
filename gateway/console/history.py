"""The charts' figures: the last quarter of an hour, in steps of a few seconds."""

import bisect
import itertools
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from daybreak_core.chat.messages import Json

STEP_SECONDS = 5
MOST_STEPS = 180
MINUTE_STEPS = 60 // STEP_SECONDS
# Of each latency, for each step. With more requests than that, percentiles come from an even sample.
SAMPLE_SIZE = 100


@dataclass
class _Sample:
    values: list[float] = field(default_factory=list)
    seen: int = 0

    def add(self, value: float | None) -> None:
        if value is None:
            return
        self.seen += 1
        if len(self.values) < SAMPLE_SIZE:
            self.values.append(value)
        elif (place := random.randrange(self.seen)) < SAMPLE_SIZE:
            self.values[place] = value


@dataclass
class _Step:
    number: int
    first_token: _Sample = field(default_factory=_Sample)
    per_token: _Sample = field(default_factory=_Sample)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: float = 0
    figures: Json | None = None  # Kept once the step is over.


class History:
    """Times are seconds on a monotonic clock. It has no timer, so it does nothing in an idle gateway."""

    def __init__(self, now: float) -> None:
        self._steps = deque([_Step(int(now // STEP_SECONDS))], MOST_STEPS)
        self._begun_at = now

    def note_request(
        self, now: float, first_token: float | None, per_token: float | None, prompt: int, cached: int
    ) -> None:
        step = self._step(now)
        step.first_token.add(first_token)
        step.per_token.add(per_token)
        step.prompt_tokens += prompt
        step.cached_tokens += cached

    def note_tokens(self, now: float, count: float) -> None:
        self._step(now).reply_tokens += count

    def describe(self, now: float) -> Json:
        """The points are the steps that are over. They begin with the first traffic, or a minute ago."""
        self._step(now)
        *over, current = self._steps
        for step in over:
            step.figures = step.figures or _figures([step], STEP_SECONDS)
        quiet = len(list(itertools.takewhile(lambda s: not (s.reply_tokens or s.prompt_tokens), over)))
        points = [step.figures for step in over[min(quiet, max(len(over) - MINUTE_STEPS - 1, 0)) :]]
        minute = [*over[-MINUTE_STEPS:], current]
        seconds = now - max(minute[0].number * STEP_SECONDS, self._begun_at)
        return {
            "step": STEP_SECONDS,
            "points": [{}] * (MINUTE_STEPS + 1 - len(points)) + points,
            "minute": _figures(minute, max(seconds, 1)),
        }

    def _step(self, now: float) -> _Step:
        number = int(now // STEP_SECONDS)
        first_new = max(self._steps[-1].number + 1, number - MOST_STEPS + 1)
        self._steps.extend(map(_Step, range(first_new, number + 1)))
        return self._steps[-1]


def _figures(steps: Sequence[_Step], seconds: float) -> Json:
    figures = {"tokens_a_second": sum(step.reply_tokens for step in steps) / seconds}
    if prompt_tokens := sum(step.prompt_tokens for step in steps):
        figures["hit_rate"] = sum(step.cached_tokens for step in steps) / prompt_tokens
    figures |= _percentiles("first_token", [step.first_token for step in steps])
    figures |= _percentiles("per_token", [step.per_token for step in steps])
    return {name: round(value, 5) for name, value in figures.items()}


def _percentiles(name: str, samples: Sequence[_Sample]) -> dict[str, float]:
    """By nearest rank. A value stands for as many requests as its step had for each one that it kept."""
    weighted = sorted((value, s.seen / len(s.values)) for s in samples for value in s.values)
    if not weighted:
        return {}
    ranks = list(itertools.accumulate(weight for _, weight in weighted))
    return {f"{name}_p{p}": weighted[bisect.bisect_left(ranks, ranks[-1] * p / 100)][0] for p in (50, 95)}
