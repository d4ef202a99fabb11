"""Judges a canary revision against the stable one on answer similarity, failure rate and latency."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal

from daybreak_cli.tools.rollout.statistics import failures_p_value, slowdown_p_value

# Significance levels. The one for failures holds over the whole rollout, and the one for latency holds for
# each of the dozen or so times that latency is tested.
FAILURE_LEVEL, LATENCY_LEVEL = 0.01, 0.001
# How far the canary's failure rate may exceed the stable revision's.
FAILURE_MARGIN = 0.01
MIN_LATENCY_SAMPLES = 5
LATENCIES = {"ttft_seconds": "time to first token", "tpot_seconds": "time per token"}

# "unsure" means that the canary is beyond the limit, but not significantly so.
Verdict = Literal["pass", "unsure", "fail"]


@dataclass(frozen=True)
class CanaryCheck:
    """Holds one comparison of the canary with the stable revision, which is one row of the report.

    `share` is the canary's fraction of the traffic in the stage. A check of answers has a `share` of 0 and no
    `stable` value or `p_value`, and its `limit` is a minimum. In the other checks, `limit` is a maximum.
    """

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
class RevisionStats:
    """Holds the conversation count, failures and latencies of one model revision in one rollout stage."""

    num_conversations: int = 0
    failed_ids: set[str] = field(default_factory=set)
    num_unlisted_failures: int = 0  # Failed conversations whose ids the gateways did not list.
    times: dict[str, list[float]] = field(default_factory=lambda: {kind: [] for kind in LATENCIES})

    @property
    def num_failures(self) -> int:
        return len(self.failed_ids) + self.num_unlisted_failures

    @property
    def sample_size(self) -> int:
        """Return the denominator of the failure rate: the count of conversations, or of failures if larger.

        Failures can outnumber conversations when a conversation began at a gateway that never reported it.
        """
        return max(self.num_conversations, self.num_failures)


class ObservedStats:
    """Keeps the latest canary stats from every gateway, including gateways that have since exited."""

    def __init__(self, stable: str, canary: str) -> None:
        self._names = stable, canary
        self._by_gateway: dict[str, list[Mapping[str, Any]]] = {}

    def update(self, by_gateway: Mapping[str, list[Mapping[str, Any]]]) -> None:
        """Store the latest statistics of each gateway in `by_gateway`, and keep those of the other gateways.

        `by_gateway` maps each gateway to its list of `StageStats` protobuf messages, as JSON.
        """
        self._by_gateway |= by_gateway

    def at_share(self, share: float) -> tuple[RevisionStats, RevisionStats]:
        """Return the (stable, canary) statistics of one rollout stage, summed over all gateways.

        The stage is identified by `share`, the fraction of new conversations that the canary got in it.
        """
        found = {name: RevisionStats() for name in self._names}
        for part in (part for parts in self._by_gateway.values() for part in parts if part["share"] == share):
            if total := found.get(part["revision"]):
                total.num_conversations += int(part["num_conversations"])
                total.failed_ids.update(part["failed_ids"])
                total.num_unlisted_failures += int(part["num_unlisted_failures"])
                for kind, times in total.times.items():
                    times += part[kind]
        return found[self._names[0]], found[self._names[1]]


def check_answers(name: str, similarities: Sequence[float], min_similarity: float) -> CanaryCheck:
    """Check that the canary's answers have a mean similarity to the stable ones of at least `min_similarity`.

    `similarities` has a value from 0 to 1 for each prompt, and `name` labels the check in the report.

    The prompts are fixed and the answers greedy, so the mean is exact and needs no significance test.
    """
    mean, count = fmean(similarities), len(similarities)
    return CanaryCheck(
        name, 0, None, mean, min_similarity, count, count, None, "pass" if mean >= min_similarity else "fail"
    )


def check_failures(stats: ObservedStats, shares: Sequence[float]) -> CanaryCheck:
    """Check that the canary's failure rate is at most `FAILURE_MARGIN` above the stable revision's.

    `shares` names the rollout stages to include, each by the canary's fraction of the traffic. The test is
    stratified by stage, since stages differ in that fraction and in load.

    A rate beyond the limit, or of 100%, gives "fail" if the excess is significant, and otherwise "unsure".
    """
    stages = [(share, *stats.at_share(share)) for share in shares]
    p_value = failures_p_value((share, new.num_failures, old.num_failures) for share, old, new in stages)
    stable_count = sum(old.sample_size for _, old, _ in stages)
    canary_count = sum(new.sample_size for *_, new in stages)
    canary = sum(new.num_failures for *_, new in stages) / max(canary_count, 1)
    # The stable revision's failure rate, with each stage weighted by the canary's conversations in it.
    weighted = sum(new.sample_size * old.num_failures / max(old.sample_size, 1) for _, old, new in stages)
    stable = weighted / max(canary_count, 1)
    limit = stable + FAILURE_MARGIN
    # A canary whose conversations all failed never passes, even if the stable revision's all failed too.
    verdict = _verdict(canary <= limit and canary < 1, p_value < FAILURE_LEVEL)
    return CanaryCheck(
        "failures", shares[-1], stable, canary, limit, stable_count, canary_count, p_value, verdict
    )


def check_latencies(stats: ObservedStats, share: float, max_slowdown: float) -> list[CanaryCheck]:
    """Check that the canary's median TTFT and TPOT are at most `max_slowdown` times the stable revision's.

    Only the rollout stage in which the canary got the fraction `share` of the traffic counts. A median beyond
    the limit gives "fail" if the slowdown is significant, and otherwise "unsure".

    A check with too few samples is left out. A reply of one token, for example, has no time per token.
    """
    checks, both = [], stats.at_share(share)
    for kind, name in LATENCIES.items():
        stable, canary = (each.times[kind] for each in both)
        if min(len(stable), len(canary)) >= MIN_LATENCY_SAMPLES:
            stable_median, canary_median = median(stable), median(canary)
            limit, p_value = max_slowdown * stable_median, slowdown_p_value(stable, canary, max_slowdown)
            verdict = _verdict(canary_median <= limit, p_value < LATENCY_LEVEL)
            counts = len(stable), len(canary)
            checks.append(
                CanaryCheck(name, share, stable_median, canary_median, limit, *counts, p_value, verdict)
            )
    return checks


def _verdict(is_within_limit: bool, is_significant: bool) -> Verdict:
    return "pass" if is_within_limit else "fail" if is_significant else "unsure"
