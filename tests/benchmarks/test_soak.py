"""Checks that the soak test would notice a small leak."""

import subprocess
import sys

from benchmarks.reliability.soak import object_growth
from testkit.census import Census
from testkit.mesh.processes import environment

# Each line of input stands for 2,000 requests, and says how many to keep. The rest are garbage in cycles.
SERVER = """
import sys

class Request:
    def __init__(self):
        self.cycle = self

kept = []
for line in sys.stdin:
    requests = [Request() for _ in range(2000)]
    kept += requests[: int(line)]
    del requests
    print(flush=True)
"""


def test_the_census_tells_a_leak_of_one_request_in_ten_from_garbage(tmp_path):
    census = Census(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], env=environment(**census.variables), **pipes
    ) as server:

        def objects_after(leaked):
            print(leaked, file=server.stdin, flush=True)
            server.stdout.readline()
            return census.take({"decode": server.pid})

        first, second, third = map(objects_after, (0, 0, 200))
    line, is_flat = object_growth(second - first, 2000)
    assert is_flat, line
    line, is_flat = object_growth(third - second, 2000)
    assert not is_flat and "200 __main__.Request in decode" in line
