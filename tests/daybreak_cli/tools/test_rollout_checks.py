"""Checks that the statistical tests of `daybreak rollout` keep their significance levels and have power."""

import asyncio
import contextlib
import itertools
import math
import random

import pytest
from google.protobuf.json_format import MessageToDict
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_cli.tools.rollout.canary import CanaryPhase, CanaryRejectedError, RolloutConfig
from daybreak_cli.tools.rollout.checks import ObservedStats, check_failures, check_latencies
from daybreak_cli.tools.rollout.prompts import read_prompts
from daybreak_cli.tools.rollout.statistics import failures_p_value, similarity, slowdown_p_value
from daybreak_core.errors import SetupError
from gateway.revisions.canary_stats import CanaryStats
from gateway.revisions.conversations import StickySession


def ever_significant(rng, risk_ratio, failures, level):
    """Return whether the p-value ever falls below `level`, when it is checked after every failure.

    The first half of the failures come at a share of 10%, and the rest at 50%.
    """
    stages = [[0.1, 0, 0], [0.5, 0, 0]]
    for number in range(failures):
        share, *_ = stage = stages[2 * number // failures]
        stage[1 if rng.random() < share * risk_ratio / (share * risk_ratio + 1 - share) else 2] += 1
        if failures_p_value(stages) < level:
            return True
    return False


def test_checking_after_every_failure_keeps_the_level_and_has_power():
    rng = random.Random(0)
    assert sum(ever_significant(rng, 1, 100, 0.05) for _ in range(400)) <= 0.05 * 400
    assert sum(ever_significant(rng, 5, 100, 0.01) for _ in range(100)) >= 95
    assert failures_p_value([(0.1, 0, 0)]) == 1 and failures_p_value([(0.1, 10**6, 0)]) == 0


def test_the_latency_test_agrees_with_counting_every_permutation():
    rng = random.Random(0)
    stable, canary = [rng.uniform(1, 2) for _ in range(7)], [rng.uniform(2.5, 4.5) for _ in range(7)]
    times = sorted([2 * time for time in stable] + canary)
    observed = sum(times.index(time) for time in canary)
    sums = [sum(ranks) for ranks in itertools.combinations(range(14), 7)]
    exact = sum(each >= observed for each in sums) / len(sums)
    assert slowdown_p_value(stable, canary, 2) == pytest.approx(exact, abs=0.01)


def canary_stats_of(stable, canary, share=0.1):
    def stage_stats(revision, conversations, failed, seconds):
        times = [seconds * (1 + number / conversations) for number in range(conversations)]
        names = list(map(str, range(failed)))
        counts = {
            "num_conversations": str(conversations),
            "failed_ids": names,
            "ttft_seconds": times,
            "tpot_seconds": [],
        }
        return {"revision": revision, "share": share, "num_unlisted_failures": "0", **counts}

    return {"one gateway": [stage_stats("old", *stable)], "another": [stage_stats("new", *canary)]}


@pytest.mark.parametrize(
    ("stable", "canary", "verdicts"),
    [
        ((270, 0, 1), (30, 0, 1.4), ["pass", "pass"]),
        ((270, 27, 1), (30, 3, 1.55), ["pass", "unsure"]),
        ((270, 0, 1), (30, 1, 2), ["unsure", "fail"]),
        ((270, 0, 1), (30, 4, 0.5), ["fail", "pass"]),
        ((270, 270, 1), (30, 30, 1), ["unsure", "pass"]),
    ],
)
def test_verdicts(stable, canary, verdicts):
    stats = ObservedStats("old", "new")
    for gateway, report in canary_stats_of(stable, canary).items():  # The gateways report one at a time.
        stats.update({gateway: report})
    checks = [check_failures(stats, [0.1]), *check_latencies(stats, 0.1, 1.5)]
    assert [check.verdict for check in checks] == verdicts


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (((270, 54), (30, 6)), ((30, 0), (30, 5)), "unsure"),
        (((270, 0), (30, 0)), ((30, 6), (30, 6)), "pass"),
    ],
)
def test_an_outage_of_both_in_one_stage_neither_hides_failures_nor_is_blamed(first, second, verdict):
    stats = ObservedStats("old", "new")
    for share, (stable, canary) in ((0.1, first), (0.5, second)):
        reports = canary_stats_of((*stable, 1), (*canary, 1), share)
        stats.update({f"{gateway} {share}": report for gateway, report in reports.items()})
    assert check_failures(stats, [0.1, 0.5]).verdict == verdict


def test_a_flood_of_failures_is_counted_in_a_small_report():
    gateway_stats, stats = CanaryStats(), ObservedStats("old", "new")
    for number in [*range(50_000), 0, 49_999]:
        gateway_stats.record_failure(StickySession("new", 0.1), number.to_bytes(16))
    assert gateway_stats.report().ByteSize() < 50_000
    stats.update(MessageToDict(gateway_stats.report(), True, preserving_proto_field_name=True))
    assert stats.at_share(0.1)[1].num_failures == 50_000


class FakeRolloutClient:
    """Fakes a gateway whose revisions answer alike, and that reports the next of `polls` at each poll."""

    last_outage_at = 0

    def __init__(self, polls):
        self._polls = iter(polls)

    async def answer(self, prompt, revision):
        return [("a", {"a": 0})]

    async def send_conversation(self, prompt):
        await asyncio.sleep(0.01)

    async def step(self, step, share):
        info = {"is_ready": True, "fingerprint": "", "has_chat_template": True, "accepts_images": False}
        canary_stats = canary_stats_of(*next(self._polls)) if share else {}
        return {
            "stable": "old",
            "outcome": "",
            "revisions": {"old": info, "new": info},
            "canary_stats": canary_stats,
        }


@pytest.mark.parametrize(
    ("canary", "reason"),
    [
        ([(30, 1, 1), (60, 1, 1), (120, 1, 1)], None),
        ([(30, 1, 1), (60, 1, 1), (120, 2, 1)], "still looked worse on failures"),
        ([(30, 0, 1.55), (60, 0, 2)], "did not pass on time to first token"),
        ([(4, 4, 1)], "did not pass on failures"),
    ],
)
async def test_a_stage_goes_on_until_it_is_sure_and_ends_early_on_failures(canary, reason):
    client = FakeRolloutClient([((9 * poll[0], 0, 1), poll) for poll in canary])
    phase = CanaryPhase(
        client, RolloutConfig([0.1], 0, 30, 0.6, 1.5, ()), "new", await client.step("begin", 0), print
    )
    with pytest.raises(CanaryRejectedError, match=reason) if reason else contextlib.nullcontext():
        await phase.run()
    assert phase.checks["failures", 0.1].canary_samples == canary[-1][0]


def test_similarity_ends_at_the_first_token_that_differs():
    def position(token, **probabilities):
        return token, {name: math.log(value) for name, value in probabilities.items()}

    same, unrelated = position("a", a=0.4, b=0.1), position("z", z=1)
    one, other = [same, position("a", a=0.6, b=0.4), same], [same, position("b", b=0.7, a=0.3), unrelated]
    assert similarity(one, other) == pytest.approx((1 + 0.7) / 2)
    assert (similarity(one, one), similarity(one, [unrelated]), similarity(one, [])) == (1, 0, 0)
    assert similarity(one, [("a", {"a": -9999})]) == 0


def test_a_file_of_prompts(tmp_path):
    (path := tmp_path / "prompts").write_text('Hello\n\n{"prompt": "Once"}\n')
    assert [prompt.is_chat for prompt in read_prompts(path)] == [True, False]
    for text, message in (
        ("\n", "is empty"),
        ("a\n{b", "line 2 .* not JSON"),
        ("{}", "`messages` or `prompt`"),
    ):
        path.write_text(text)
        with pytest.raises(SetupError, match=message):
            read_prompts(path)


@pytest.mark.parametrize(
    "options",
    [
        "--shares 50,10",
        "--shares 100",
        "--shares x",
        "--min-similarity nan",
        "--min-requests 1",
        "--shares 5 --force",
    ],
)
def test_a_bad_option_is_named_before_anything_is_sent(options):
    result = CliRunner().invoke(app, ["rollout", "v2", "--url", "no url", *options.split()])
    assert isinstance(result.exception, SetupError) and options.split()[0] in str(result.exception)
