"""Implements the statistical tests that compare a canary with the stable revision."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

# The alternative hypotheses: how many times as often a faulty canary might fail.
RISK_RATIOS = (1.5, 3, 10, 100, 10_000)

# A generated token, and the top log-probabilities at its position.
TokenLogprobs = tuple[str, Mapping[str, float]]


def failures_p_value(stages: Iterable[tuple[float, int, int]]) -> float:
    """Return a p-value for the hypothesis that the canary fails no more often than the stable revision.

    Each of `stages` is (the canary's fraction of the traffic, the canary's failures, the stable revision's
    failures). The test is sequential, so the p-value may be checked after every failure without raising the
    false-alarm rate.

    Under the hypothesis, a given failure is the canary's with a probability of at most that fraction. The
    mean likelihood ratio over `RISK_RATIOS` is then a supermartingale, and Ville's inequality applies.
    """
    logs = [0.0] * len(RISK_RATIOS)
    for share, canary, stable in stages:
        for number, ratio in enumerate(RISK_RATIOS):
            logs[number] += canary * math.log(ratio) - (canary + stable) * math.log(share * ratio + 1 - share)
    top = max(logs)
    evidence = top + math.log(sum(math.exp(each - top) for each in logs) / len(logs))
    return math.exp(-max(evidence, 0))


def slowdown_p_value(stable: Sequence[float], canary: Sequence[float], max_slowdown: float) -> float:
    """Return a p-value for the hypothesis that the canary is at most `max_slowdown` times as slow as stable.

    `stable` and `canary` are latency samples of the two revisions.

    This is a one-sided Mann-Whitney test with the normal approximation. Ties are not corrected for, which
    only makes it more conservative.
    """
    bounds, pairs = sorted(max_slowdown * time for time in stable), len(stable) * len(canary)
    slower = sum(bisect_left(bounds, time) + bisect_right(bounds, time) for time in canary) / 2
    deviation = math.sqrt(pairs * (len(stable) + len(canary) + 1) / 12)
    return NormalDist().cdf((pairs / 2 + 0.5 - slower) / deviation)


def similarity(stable: Sequence[TokenLogprobs], canary: Sequence[TokenLogprobs]) -> float:
    """Return how alike two greedy answers are, from 0 to 1: the mean overlap of their distributions.

    Positions count up to and including the first token that differs. After it the two revisions have
    different contexts, so their distributions cannot be compared. A distribution is a position's top
    logprobs, renormalized to sum to 1. Two empty answers give 1, and one gives 0.
    """
    overlaps = []
    for (token, top), (other_token, other_top) in zip(stable, canary, strict=False):
        ours, theirs = _normalized(top), _normalized(other_top)
        overlaps.append(sum(min(ours[each], theirs[each]) for each in ours.keys() & theirs.keys()))
        if token != other_token:
            break
    return sum(overlaps) / len(overlaps) if overlaps else float(len(stable) == len(canary))


def _normalized(logprobs: Mapping[str, float]) -> dict[str, float]:
    weights = {token: math.exp(logprob) for token, logprob in logprobs.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()} if total > 0 else {}
