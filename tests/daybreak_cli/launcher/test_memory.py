import gc
import weakref
from types import SimpleNamespace

import pytest

from daybreak_cli.launcher.memory import Collector


class Cycle:
    def __init__(self):
        self.itself = self


def open_requests(count):
    return [Cycle() for _ in range(count)]


def leave_a_cycle():
    return weakref.ref(Cycle())


@pytest.fixture
def cpu():
    """Each look finds that the process has run for `step` seconds more."""
    return SimpleNamespace(step=0, used=0)


@pytest.fixture
def collector(cpu):
    def cpu_seconds():
        cpu.used += cpu.step
        return cpu.used

    gc.collect()
    gc.disable()
    yield Collector(cpu_seconds)
    gc.enable()


def test_a_steady_load_is_not_collected_until_its_cycles_pile_up(collector):
    load = [[] for _ in range(100_000)]
    collector.collect_if_due()
    cycle = leave_a_cycle()
    for _ in range(5):
        load[:] = [[] for _ in load]
        collector.collect_if_due()
    assert cycle()
    open_requests(60_000)
    collector.collect_if_due()
    assert not cycle()


def test_what_a_burst_left_is_collected_when_it_has_passed(collector):
    load = [[] for _ in range(100_000)]
    collector.collect_if_due()
    cycle = leave_a_cycle()
    load.clear()
    collector.collect_if_due()
    assert not cycle()


@pytest.mark.parametrize("ending", ["lull", "burst passes", "cycles pile up"])
def test_a_burst_is_not_collected_while_it_is_served(collector, cpu, ending):
    cpu.step, cycle, load = 1, leave_a_cycle(), []
    for arrivals in (40_000, 40_000, 40_000, 40_000, 10_000, 0):
        load += [[] for _ in range(arrivals)]
        collector.collect_if_due()
    assert cycle()
    if ending == "lull":
        cpu.step = 0
    elif ending == "burst passes":
        load.clear()
    else:
        for _ in range(9):
            open_requests(10_000)
            collector.collect_if_due()
    collector.collect_if_due()
    assert not cycle()
