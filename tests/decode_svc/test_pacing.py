import pytest

from daybreak_core.settings import Settings
from daybreak_engine.scheduler.request import RequestStatus
from decode_svc.pacing import PAUSE_BUDGET_SECONDS, Pacer, competes_with_prefill


@pytest.mark.parametrize(
    ("step", "running", "prompts", "pause"),
    [(0.05, 1, 0, 0), (0.05, 1, 1, 0), (0.05, 0, 9, 0), (0.05, 10, 3, 0.02), (0.05, 1, 99, 0.3)],
)
def test_replies_give_way_only_to_a_queue_of_prompts_and_never_for_long(step, running, prompts, pause):
    statuses = (
        [RequestStatus.RUNNING] * running
        + [RequestStatus.NEW] * prompts
        + [RequestStatus.WAITING, RequestStatus.FINISHED]
    )
    assert Pacer().pause_after(step, statuses) == pytest.approx(pause)


def test_long_prompts_cost_a_reply_a_bounded_delay():
    pacer, statuses = Pacer(), [RequestStatus.RUNNING, *[RequestStatus.LOADING_KV] * 5]
    assert sum(pacer.pause_after(0.05, statuses) for _ in range(1000)) == pytest.approx(PAUSE_BUDGET_SECONDS)
    assert pacer.pause_after(0.05, [RequestStatus.RUNNING, *statuses]) > 0


def test_one_slow_step_does_not_lengthen_the_pause_but_two_do():
    pacer, statuses = Pacer(), [RequestStatus.RUNNING, *[RequestStatus.NEW] * 2]
    pauses = [pacer.pause_after(step, statuses) for step in (0.01, 0.05, 0.01, 0.05, 0.05)]
    assert pauses == pytest.approx([0.02, 0.02, 0.02, 0.02, 0.1])


def test_only_workers_that_share_cores_give_way(monkeypatch):
    monkeypatch.setattr("decode_svc.pacing.cpu_limit", lambda: 8)
    options = [{}, {"threads": 4}, {"prefill": 0}, {"role": "decode"}]
    assert [competes_with_prefill(Settings(**each)) for each in options] == [True, False, False, False]
