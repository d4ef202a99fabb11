"""A service process gives memory back. Each test runs in a child, since the tuning is process-wide."""

import platform
import subprocess
import sys

import pytest

# It prints the MiB that stay resident after a burst of small buffers has been freed.
BURST = """
import sys, time, psutil
from daybreak_core.host import memory

def resident():
    return (psutil.Process().memory_info().rss - before) >> 20

memory.TRIM_SECONDS = 0.01
memory.tune_malloc()
before = psutil.Process().memory_info().rss
buffers = [b"x" * (64 << 10) for _ in range(1600)]
del buffers
if sys.argv[1] == "trim":
    memory.trim_regularly()
    deadline = time.monotonic() + 10
    while resident() >= 20 and time.monotonic() < deadline:
        time.sleep(0.01)
print(resident())
"""

# It prints whether a cycle that has reached the oldest generation is freed while the process stays busy.
OLD_CYCLE = """
import gc, weakref
from daybreak_core.host.memory import freeze_heap

class Cycle:
    def __init__(self):
        self.itself = self

freeze_heap()
cycle = Cycle()
reference = weakref.ref(cycle)
gc.collect(1)
del cycle
for _ in range(20):
    requests = [Cycle() for _ in range(100_000)]
print(gc.get_freeze_count() > 0, reference() is None)
"""


def output_of(program, *arguments):
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is tuned.")
def test_trimming_returns_what_a_burst_has_freed():
    assert int(output_of(BURST, "keep")) > 80
    assert int(output_of(BURST, "trim")) < 20


def test_old_cycles_are_still_collected_after_the_heap_is_frozen():
    assert output_of(OLD_CYCLE) == "True True\n"
