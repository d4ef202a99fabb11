"""Tests the figures and the workload of `daybreak bench` against values worked out by hand."""

import random

import pytest

from daybreak_cli.tools.bench.load import RequestTiming, RoundTiming
from daybreak_cli.tools.bench.report import advantages, summarize
from daybreak_cli.tools.bench.workload import BenchWorkload, generate_round

QUICK, SLOW = RequestTiming([0.1, 0.12, 0.14], 0.14, 10, 3), RequestTiming([0.5, 0.9], 0.9, 20, 5)


def test_figures_by_hand():
    result = summarize(
        "a", "m", [RoundTiming(2, [QUICK, SLOW, RequestTiming([0.01], error="cut")])], {"tpot": 50}
    )
    assert (result.completed, result.errors) == (2, {"cut": 1})
    assert result.figures == pytest.approx(
        {
            "ttft_median_ms": 300,
            "ttft_p99_ms": 496,
            "gap_median_ms": 20,
            "gap_p99_ms": 392.4,
            "output_tokens_per_second": 4,
            "total_tokens_per_second": 19,
            "requests_per_second": 1,
            "goodput": 0.5,
        }
    )


def test_an_advantage_is_above_one_for_less_waiting_and_for_more_work():
    ratios = advantages(
        summarize("a", "m", [RoundTiming(1, [QUICK])], {}),
        summarize("b", "m", [RoundTiming(4, [SLOW])], {"ttft": 1}),
    )
    assert (ratios["ttft_median_ms"], ratios["requests_per_second"], ratios["goodput"]) == (5, 4, None)


def test_a_round_without_goodput_counts():
    first = summarize("a", "m", [RoundTiming(1, [outcome]) for outcome in (QUICK, SLOW, SLOW)], {"ttft": 200})
    assert (
        advantages(first, summarize("b", "m", [RoundTiming(1, [QUICK])] * 3, {"ttft": 200}))["goodput"] == 0
    )


@pytest.mark.parametrize("corpus", [None, ["one", "two"]])
def test_prompts_share_the_prefix_and_no_more_and_arrive_at_the_rate(corpus):
    arrivals = generate_round(BenchWorkload(400, 9, 6, 1, 1, 50.0, False, True), corpus, random.Random(0))
    words = [tuple(arrival.prompt.split()) for arrival in arrivals]
    assert ({len(w) for w in words}, len({w[:6] for w in words}), len({w[6:10] for w in words})) == (
        {15},
        1,
        400,
    )
    assert arrivals[-1].seconds == pytest.approx(8, rel=0.15)
