"""The tests by which a canary is compared with the stable revision."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

# How many times as often a faulty canary might fail.
RISK_RATIOS = (1.5, 3, 10, 100, 10_000)

# A token, and the log-probabilities of the likeliest tokens in its place.
Position = tuple[str, Mapping[str, float]]


def failures_p_value(cohorts: Iterable[tuple[float, int, int]]) -> float:
    """Each cohort is the canary's share, its failed conversations, and the stable revision's.

    If the canary fails no more often, a failure is the canary's with at most the probability of its share.
    The mean likelihood ratio of the alternatives is then a supermartingale, so by Ville's inequality the
    result may be looked at after every failure, and still falls below any level at most that often.
    """
    logs = [0.0] * len(RISK_RATIOS)
    for share, canary, stable in cohorts:
        for number, ratio in enumerate(RISK_RATIOS):
            logs[number] += canary * math.log(ratio) - (canary + stable) * math.log(share * ratio + 1 - share)
    top = max(logs)
    evidence = top + math.log(sum(math.exp(each - top) for each in logs) / len(logs))
    return math.exp(-max(evidence, 0))


def slowdown_p_value(stable: Sequence[float], canary: Sequence[float], allowed: float) -> float:
    """A one-sided Mann-Whitney test of the canary's times against `allowed` times the stable ones.

    It uses the normal approximation. Ties are not corrected for, which only makes it more cautious.
    """
    bounds, pairs = sorted(allowed * time for time in stable), len(stable) * len(canary)
    slower = sum(bisect_left(bounds, time) + bisect_right(bounds, time) for time in canary) / 2
    spread = math.sqrt(pairs * (len(stable) + len(canary) + 1) / 12)
    return NormalDist().cdf((pairs / 2 + 0.5 - slower) / spread)


def similarity(stable: Sequence[Position], canary: Sequence[Position]) -> float:
    """Of two greedy answers: the mean overlap of their distributions, up to the first token that differs.

    As far as that, both revisions have read the same tokens. Beyond it, nothing could be compared.
    """
    overlaps = []
    for (token, likeliest), (other_token, other_likeliest) in zip(stable, canary, strict=False):
        ours, theirs = _normalized(likeliest), _normalized(other_likeliest)
        overlaps.append(sum(min(ours[each], theirs[each]) for each in ours.keys() & theirs.keys()))
        if token != other_token:
            break
    return sum(overlaps) / len(overlaps) if overlaps else float(len(stable) == len(canary))


def _normalized(logprobs: Mapping[str, float]) -> dict[str, float]:
    weights = {token: math.exp(logprob) for token, logprob in logprobs.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()} if total > 0 else {}
