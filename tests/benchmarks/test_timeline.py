"""Checks the simulated card's schedule, streams and events, on a clock that the tests move."""

import random
import threading

import pytest
import torch

from daybreak_engine.accelerator import Accelerator
from testkit.simulated_card import timeline
from testkit.simulated_card.runtime import Runtime
from testkit.simulated_card.timeline import Step, StepLog, Timeline, Utilization

STEP = 10


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timeline, "time", clock := Clock())
    return clock


def play(launches, ticks):
    """Return the steps' start times and the busy ticks, from a card that looks for work at each tick."""
    starts, busy, left = [], [], 0
    for tick in range(ticks):
        if not left and all(sum(when <= tick for when in rank) > len(starts) for rank in launches):
            starts.append(tick)
            left = STEP
        busy.append(left > 0)
        left -= left > 0
    return starts, busy


@pytest.mark.parametrize("seed", range(20))
def test_the_schedule_and_the_busy_share_are_those_of_a_card_played_tick_by_tick(tmp_path, seed):
    rng = random.Random(seed)
    launches = [sorted(rng.choices(range(400), k=rng.randint(20, 30))) for _ in range(1 + seed % 3)]
    steps = []
    with StepLog(tmp_path, len(launches), STEP) as log:
        for when, rank in sorted((when, rank) for rank, times in enumerate(launches) for when in times):
            log.append(rank, when, 3, 5)
            if rng.random() < 0.3:
                steps += log.read()
        steps += log.read()
    starts, busy = play(launches, 800)
    assert steps == [Step(start, start + STEP, 3, 5) for start in starts]

    first, last = rng.randrange(200), rng.randrange(201, 800)
    found, period = Utilization.of(steps, first, last), busy[first:last]
    assert found.busy_share == pytest.approx(sum(period) / len(period))
    assert found.longest_idle == max(map(len, "".join(".#"[tick] for tick in period).split("#")))


def test_an_event_waits_for_the_steps_before_it_and_no_others(tmp_path, clock):
    runtime = Runtime(Timeline(tmp_path, 0, 1, STEP))
    accelerator, events = Accelerator(torch.device("cpu"), runtime), []
    for _ in range(3):
        runtime.launch(1, 1)
        events.append(accelerator.record())
    assert clock.now == 0 and not any(event.query() for event in events)
    with accelerator.copying():
        pass
    assert clock.now == 0
    events[1].synchronize()
    assert clock.now == 2 * STEP
    assert [event.query() for event in events] == [True, True, False]
    accelerator.synchronize()
    assert clock.now == 3 * STEP


def test_a_stream_is_current_only_in_the_thread_that_chose_it(tmp_path, clock):
    runtime = Runtime(Timeline(tmp_path, 0, 1, STEP))
    compute, seen = runtime.current_stream(), []
    with runtime.stream(runtime.Stream()):
        thread = threading.Thread(target=lambda: seen.append(runtime.current_stream()))
        thread.start()
        thread.join()
        assert runtime.current_stream() is not compute
    assert seen == [compute] == [runtime.current_stream()]


def test_a_step_waits_for_the_last_rank(tmp_path, clock):
    first, second = (Timeline(tmp_path, rank, 2, STEP) for rank in range(2))
    first.launch(1, 1)
    clock.sleep(100)
    assert 0 < first.remaining(1) <= STEP
    second.launch(1, 1)
    first.wait(1)
    assert clock.now == 100 + STEP and not second.remaining(1)
