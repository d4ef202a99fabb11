"""From what was observed to a verdict on each thing that is compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal

from daybreak_cli.tools.rollout.statistics import failures_p_value, slowdown_p_value

# The level for failures holds for the whole rollout. That for latency is for each of its dozen or so looks.
FAILURE_LEVEL, LATENCY_LEVEL = 0.01, 0.001
# How much larger a part of the canary's conversations may have failed.
FAILURE_MARGIN = 0.01
FEWEST_TIMES = 5
LATENCIES = {"first_token": "time to first token", "token_gap": "time per token"}

# "unsure": it looks worse than allowed, but chance could explain that.
Verdict = Literal["pass", "unsure", "fail"]


@dataclass(frozen=True)
class Check:
    name: str
    share: float
    stable: float | None
    canary: float
    limit: float
    stable_samples: int
    canary_samples: int
    p_value: float | None
    verdict: Verdict


@dataclass
class Cohort:
    conversations: int = 0
    failed: set[str] = field(default_factory=set)
    more_failed: int = 0
    times: dict[str, list[float]] = field(default_factory=lambda: {kind: [] for kind in LATENCIES})

    @property
    def failures(self) -> int:
        return len(self.failed) + self.more_failed

    @property
    def size(self) -> int:
        """A conversation may have begun at a gateway that never reported it."""
        return max(self.conversations, self.failures)


class Observations:
    """What every gateway has last said, also those that have gone since."""

    def __init__(self, stable: str, canary: str) -> None:
        self._names = stable, canary
        self._tallies: dict[str, list[Mapping[str, Any]]] = {}

    def update(self, tallies: Mapping[str, list[Mapping[str, Any]]]) -> None:
        self._tallies |= tallies

    def cohorts(self, share: float) -> tuple[Cohort, Cohort]:
        """The stable revision's and the canary's, of the conversations that began at that share."""
        found = {name: Cohort() for name in self._names}
        for part in (part for parts in self._tallies.values() for part in parts if part["share"] == share):
            if cohort := found.get(part["revision"]):
                cohort.conversations += int(part["conversations"])
                cohort.failed.update(part["failed"])
                cohort.more_failed += int(part["more_failed"])
                for kind, times in cohort.times.items():
                    times += part[kind]
        return found[self._names[0]], found[self._names[1]]


def check_answers(name: str, similarities: Sequence[float], least: float) -> Check:
    """The prompts are fixed and the answers greedy, so the mean is exact and no estimate."""
    mean, count = fmean(similarities), len(similarities)
    return Check(name, 0, None, mean, least, count, count, None, "pass" if mean >= least else "fail")


def check_failures(observations: Observations, shares: Sequence[float]) -> Check:
    """Over all the stages so far. Each is compared within itself, as their shares and their loads differ."""
    stages = [(share, *observations.cohorts(share)) for share in shares]
    p_value = failures_p_value((share, new.failures, old.failures) for share, old, new in stages)
    stable_count, canary_count = sum(old.size for _, old, _ in stages), sum(new.size for *_, new in stages)
    canary = sum(new.failures for *_, new in stages) / max(canary_count, 1)
    # The stable revision's rate, had its conversations been spread over the stages as the canary's were.
    stable = sum(new.size * old.failures / max(old.size, 1) for _, old, new in stages) / max(canary_count, 1)
    limit = stable + FAILURE_MARGIN
    # One that has answered nobody has shown nothing, however the stable one fares.
    verdict = _verdict(canary <= limit and canary < 1, p_value < FAILURE_LEVEL)
    return Check("failures", shares[-1], stable, canary, limit, stable_count, canary_count, p_value, verdict)


def check_latencies(observations: Observations, share: float, allowed: float) -> list[Check]:
    """Replies of a single token have no time per token, so that check may be absent."""
    checks, cohorts = [], observations.cohorts(share)
    for kind, name in LATENCIES.items():
        stable, canary = (cohort.times[kind] for cohort in cohorts)
        if min(len(stable), len(canary)) >= FEWEST_TIMES:
            usual, found, p_value = median(stable), median(canary), slowdown_p_value(stable, canary, allowed)
            verdict = _verdict(found <= allowed * usual, p_value < LATENCY_LEVEL)
            counts = len(stable), len(canary)
            checks.append(Check(name, share, usual, found, allowed * usual, *counts, p_value, verdict))
    return checks


def _verdict(is_within_limit: bool, is_significant: bool) -> Verdict:
    return "pass" if is_within_limit else "fail" if is_significant else "unsure"
