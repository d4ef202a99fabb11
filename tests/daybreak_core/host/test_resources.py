"""Thread pools and memory limits follow the process's own cgroup, and idle threads sleep."""

import os
import subprocess
import sys

import psutil
import pytest

GIB = 2**30
UNLIMITED_V1 = "9223372036854771712"
V2 = [("cgroup2", "/", "all", "rw")]
V1 = [("cgroup", "/", "cpu,cpuacct", "rw,cpu,cpuacct"), ("cgroup", "/", "memory", "rw,memory")]
# Each case has /proc/self/cgroup, the mounts, the cgroup files, and the CPUs and GiB that they allow.
CASES = {
    "docker": ("0::/", V2, {"all/cpu.max": "250000 100000", "all/memory.max": 3 * GIB}, 3, 3),
    "no limits": ("0::/a", V2, {"all/a/cpu.max": "max 100000", "all/a/memory.max": "max"}, 64, 512),
    "systemd, with limits on the unit and its slice": (
        "0::/a.slice/b:c.service",
        V2,
        {
            "all/a.slice/cpu.max": "400000 100000",
            "all/a.slice/memory.max": 9 * GIB,
            "all/a.slice/b:c.service/cpu.max": "800000 100000",
            "all/a.slice/b:c.service/memory.high": 5 * GIB,
            "all/other.slice/memory.max": GIB,
        },
        4,
        5,
    ),
    "a fraction of a CPU": ("0::/", V2, {"all/cpu.max": "5000 50000"}, 1, 512),
    "slurm on v1, beside an empty v2": (
        "5:cpuset:/x\n4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm/job\n0::/",
        V1 + V2,
        {
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": 600000,
            "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
            "memory/slurm/job/memory.limit_in_bytes": 7 * GIB,
            "memory/slurm/job/step/memory.limit_in_bytes": UNLIMITED_V1,
        },
        6,
        7,
    ),
    "docker on v1, which mounts the container's subtree": (
        "4:memory:/docker/1f/inner",
        [("cgroup", "/docker/1f", "the memory", "rw,memory")],
        {"the memory/memory.limit_in_bytes": 4 * GIB, "the memory/inner/memory.limit_in_bytes": 2 * GIB},
        64,
        2,
    ),
    "a process outside the mounted subtree": ("0::/../a", V2, {"all/memory.max": GIB}, 64, 512),
    "no cgroups": ("", [], {}, 64, 512),
}


def write_tree(root, groups, mounts, files):
    lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for kind, top, name, options in mounts:
        place = str(root / name).replace(" ", r"\040")
        lines.append(f"36 22 0:32 {top} {place} rw,relatime shared:9 - {kind} cgroup {options}")
    for name, text in (files | {"self/cgroup": groups, "self/mountinfo": "\n".join(lines)}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n".lstrip())
    return root / "self"


def run_python(program, **variables):
    """Run `program` in a child that lacks the thread-pool variables which Daybreak set in this process."""
    prefixes = ("OMP_", "OPENBLAS_", "RAYON_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_of_the_cgroup_and_its_ancestors_applies(case, tmp_path, monkeypatch):
    from daybreak_core.host import resources as host

    *tree, cpus, gibibytes = CASES[case]
    memory = psutil.virtual_memory()._replace(total=512 * GIB)
    monkeypatch.setattr(host, "PROC_SELF", write_tree(tmp_path, *tree))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (host.cpu_limit(), host.memory_limit()) == (cpus, gibibytes * GIB)


def test_a_cpu_quota_sizes_the_pools_of_torch_and_asyncio(tmp_path):
    proc = write_tree(tmp_path, "0::/job", V2, {"all/job/cpu.max": "100000 100000"})
    program = f"""
import pathlib, daybreak_core.host.resources
daybreak_core.host.resources.PROC_SELF = pathlib.Path({str(proc)!r})
import daybreak_cli, torch
print(torch.get_num_threads(), daybreak_core.host.resources.executor_threads())
"""
    assert run_python(program).stdout == "1 5\n"


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the report of GNU OpenMP.")
@pytest.mark.parametrize("entry_point", ["daybreak_cli.main", "daybreak_engine.executor.rank"])
def test_torchs_idle_threads_do_not_spin_with_no_variable_set(entry_point):
    report = run_python(f"import {entry_point}, torch", OMP_DISPLAY_ENV="verbose").stderr
    assert "GOMP_SPINCOUNT = '0'" in report


def test_a_users_own_wait_policy_is_kept():
    program = "import daybreak_cli, os; print(os.environ['OMP_WAIT_POLICY'])"
    assert run_python(program, OMP_WAIT_POLICY="ACTIVE").stdout == "ACTIVE\n"
