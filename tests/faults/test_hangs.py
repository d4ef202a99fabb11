"""Tests that a worker whose step hangs is ended, and that its streams finish elsewhere unchanged."""

import asyncio
import random
import signal
import subprocess
import sys
import time

import pytest

from testkit.mesh.cluster import OTHER_KEY, Cluster
from testkit.mesh.faulty_service import HOLD_THE_GIL
from testkit.mesh.processes import Mesh
from testkit.mesh.traffic import answer, random_request
from testkit.parallel import flags

ROLES = {"gateway": 1, "vision": 2, "prefill": 1, "decode": 2}
MESSAGE = "A step has made no progress"


async def hang_at(cluster, stage, seed, how=""):
    """Run requests while a step hangs, check their replies, and return the role of the hung service."""
    rng = random.Random(seed)
    requests = [random_request(rng, 8 * seed + number, False) | {"resumable": False} for number in range(8)]
    async with cluster.client(OTHER_KEY) as client:
        calm = await asyncio.gather(*(answer(client, request) for request in requests))
    cluster.arm(stage, how)
    async with cluster.client() as client:
        assert await asyncio.gather(*(answer(client, request) for request in requests)) == calm
    [tripped] = cluster.folder.glob("tripped-*")
    [hung] = [service for service in cluster.services if tripped.name == f"tripped-{service.process.pid}"]
    assert await asyncio.to_thread(hung.process.wait, 10) == 70
    tripped.unlink()
    return hung.role


async def test_a_hung_worker_of_any_role_is_ended_and_its_streams_fail_over(checkpoint, tmp_path):
    settings = {"step_timeout": 2, "max_num_batched_tokens": 64}
    async with Cluster(checkpoint("idefics3"), tmp_path, ROLES, toy=True, **settings) as cluster:
        assert await hang_at(cluster, "encode", 0) == "vision"
        assert await hang_at(cluster, "prefill", 1) == "prefill"
        assert await hang_at(cluster, "decode", 2, HOLD_THE_GIL) == "decode"
        assert cluster.log.count(MESSAGE) == 3 and "in pass_stage" in cluster.log


@pytest.mark.long
async def test_the_default_timeout_ends_a_hang(checkpoint, tmp_path):
    async with Cluster(checkpoint("idefics3"), tmp_path, ROLES, toy=True) as cluster:
        assert await hang_at(cluster, "decode", 0) == "decode"


# One command that outlasts the timeout while it computes, and one that does so while it is stopped.
SLOW_STEPS = """
import asyncio, time, torch
from daybreak_engine.backends import open_backend
from daybreak_core.settings import Settings
from daybreak_engine.worker.model_thread import ModelThread

settings = Settings(device="cpu", step_timeout=1)
ops, x = open_backend(settings), torch.ones(64, 4096)

def compute():
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        ops.add(x, x)

def wait_for_a_line():
    print("waiting", flush=True)
    input()

async def main():
    async with ModelThread("engine") as thread:
        thread.start_watchdog(settings, "cpu")
        await thread.call(compute)
        await thread.call(wait_for_a_line)

asyncio.run(main())
"""


def test_a_slow_step_and_a_stopped_process_are_not_taken_for_hangs():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SLOW_STEPS], **pipes) as process:
        assert process.stdout.readline() == b"waiting\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        process.communicate(b"\n")
    assert process.returncode == 0


# Rank 1 stays out of one step, so rank 0 waits in a collective. Both go on answering pings.
HANG_A_RANK = """
import os, sys, time
if sys.orig_argv[-2:] == ["daybreak_engine.executor.rank", "1"]:
    from daybreak_engine.runner.model_runner import ModelRunner
    def start(self, step, start=ModelRunner.start):
        if os.path.exists({trigger!r}):
            os.unlink({trigger!r})
            time.sleep(1000)
        return start(self, step)
    ModelRunner.start = start
"""


@pytest.mark.long
def test_the_launcher_replaces_a_worker_whose_collective_hangs(checkpoint, tmp_path, monkeypatch):
    trigger = tmp_path / "hang"
    (tmp_path / "sitecustomize.py").write_text(HANG_A_RANK.format(trigger=str(trigger)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = "--prefill", 0, "--step-timeout", 3, "--cache-dir", tmp_path, *flags("tp2")
    body = {"prompt": "Once", "max_tokens": 20, "ignore_eos": True, "seed": 1}
    with Mesh(checkpoint("granitemoe"), *options) as mesh:
        calm = mesh.http.post("/v1/completions", json=body).json()["choices"]
        trigger.touch()
        assert mesh.http.post("/v1/completions", json=body, timeout=120).json()["choices"] == calm
        assert MESSAGE in mesh.output
