"""Checks that the launcher restarts its services, and leaves no process or file behind however it ends."""

import contextlib
import os
import signal
import time
from pathlib import Path

import httpx
import psutil
import pytest

from testkit.mesh.processes import FREE_PORTS, GRANITE, Server, alive, eventually


def assert_nothing_is_left(server, processes):
    server.process.wait(15)
    eventually(lambda: not alive(processes), seconds=10)
    assert [path.name for path in server.folder.iterdir()] == ["gateway.py"]
    assert "Traceback" not in server.output


def redis_of(server):
    return [process for process in alive(server.descendants()) if process.name().endswith("-server")]


def test_dead_services_come_back_and_ctrl_c_ends_them_all(start_mesh, checkpoint):
    with start_mesh(checkpoint("llama"), "--route", "split", api_key="hunter2") as mesh:
        expected = mesh.complete("Hi", temperature=0)["choices"]
        assert not any("hunter2" in " ".join(process.cmdline()) for process in mesh.descendants())
        assert not any("torch" in region.path for region in psutil.Process(mesh.process.pid).memory_maps())

        killed = {service["pid"] for service in mesh.services()} | {redis_of(mesh)[0].pid}
        for pid in killed:
            os.kill(pid, signal.SIGKILL)

        def recovered():
            try:
                services = mesh.services()
            except httpx.TransportError:
                return False
            return sum(entry["state"] == "ready" and entry["pid"] not in killed for entry in services) == 3

        eventually(recovered, seconds=60)
        assert mesh.complete("Hi", temperature=0)["choices"] == expected
        assert "The decode service was killed" in mesh.output

        processes = mesh.descendants()
        mesh.press_ctrl_c()
        assert_nothing_is_left(mesh, processes)
        assert mesh.process.returncode == 0
        assert "goaway" not in mesh.output


def test_sigkill_leaves_nothing(start_mesh, checkpoint):
    with start_mesh(checkpoint("llama"), "--prefill", 0) as mesh:
        assert redis_of(mesh)
        processes = mesh.descendants()
        mesh.process.kill()
        assert_nothing_is_left(mesh, processes)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_start_up_leaves_nothing(checkpoint, cache, number):
    with Server(checkpoint("llama"), *FREE_PORTS, *cache) as server:
        eventually(lambda: any("decode" in process.cmdline() for process in alive(server.descendants())))
        processes = server.descendants()
        server.process.send_signal(number)
        assert_nothing_is_left(server, processes)


@pytest.mark.long
def test_ctrl_c_while_weights_are_packed_leaves_no_part_of_them(tmp_path):
    def is_writing(process):
        with contextlib.suppress(psutil.Error, OSError):
            files = Path(f"/proc/{process.pid}/fd").iterdir()
            return any(
                path.readlink().is_relative_to(tmp_path) and path.stat().st_size > 1e6 for path in files
            )
        return False

    # A fast host would finish packing a smaller model before the interrupt took effect.
    with Server(GRANITE, *FREE_PORTS, "--cache-dir", tmp_path, "--prefill", 0) as server:
        eventually(lambda: any(map(is_writing, server.descendants())), seconds=200)
        processes = server.descendants()
        server.press_ctrl_c()
        assert_nothing_is_left(server, processes)
    assert [path for path in tmp_path.rglob("*") if path.stat().st_size > 1e6] == []


@pytest.mark.long
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="Needs Linux's scheduler statistics.")
def test_an_idle_mesh_uses_under_two_percent_of_a_core(start_mesh, checkpoint):
    def seconds_used(pids):
        files = [path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
        return sum(int(path.read_text().split()[0]) for path in files) / 1e9

    with start_mesh(checkpoint("idefics3")) as mesh:
        mesh.complete("Hi")
        time.sleep(3)
        pids = [mesh.process.pid, *(process.pid for process in mesh.descendants())]
        before = seconds_used(pids)
        time.sleep(15)
        share = (seconds_used(pids) - before) / 15
    print(f"Idle, the mesh used {share:.2%} of a core.")
    assert 0 < share < 0.02
