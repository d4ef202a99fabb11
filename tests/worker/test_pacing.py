import pytest

from decode_svc.pacing import pause_after
from engine.sequence import Stage


@pytest.mark.parametrize(
    ("step", "running", "prompts", "pause"),
    [(0.05, 1, 0, 0), (0.05, 1, 1, 0), (0.05, 0, 9, 0), (0.05, 10, 3, 0.02), (0.05, 1, 99, 0.3)],
)
def test_replies_give_way_only_to_a_queue_of_prompts_and_never_for_long(step, running, prompts, pause):
    stages = [Stage.RUNNING] * running + [Stage.NEW] * prompts + [Stage.WAITING, Stage.DONE]
    assert pause_after(step, stages) == pytest.approx(pause)
