"""Reads how much CPU and memory this process may use, and sizes the libraries' thread pools to match.

A container, a systemd unit and a Slurm job each set their limits on a cgroup, which is the process's
own or one of its ancestors. `os.cpu_count()` and the host's memory total show none of them.
"""

import hashlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC_SELF = Path("/proc/self")

# By default an idle OpenMP or OpenBLAS thread spins for milliseconds. When another process wants a
# core, the spinning thread then keeps the thread that it waits for from running, at every operation.
NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# Torch, MKL and OpenBLAS all read the first variable. The tokenizer and the grammar engine read the second.
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")


def cpu_limit() -> int:
    """Return how many CPUs this process can keep busy, given its affinity mask and its cgroup's quota.

    A fractional quota is rounded up.
    """
    # The kernel applies a cpuset to the affinity mask, so cpusets need no reading.
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:  # With no quota, only the period is a positive number.
                limits.append(math.ceil(quota / period))
    return min(limits)


def compute_threads() -> int:
    """Return the default number of threads for tensor arithmetic: one for each usable physical core."""
    return min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, cpu_limit())


def executor_threads() -> int:
    """Return the size of asyncio's default executor: Python's own formula, applied to `cpu_limit`."""
    return min(32, cpu_limit() + 4)


def memory_limit() -> int:
    """Return the bytes of memory that this process's cgroup may use, or the host's total if that is less."""
    return _tightest_memory_limit()[0]


def has_memory_limit() -> bool:
    """Return whether a cgroup gives this process less than the host's memory."""
    return _tightest_memory_limit()[1] is not None


def memory_scope() -> str:
    """Return an id of the cgroup or host that sets this process's memory limit.

    Processes get the same id when the same cgroup sets their lowest limit, or when they are on one host and
    no cgroup limits them.
    """
    cgroup = _tightest_memory_limit()[1]
    # Containers have their own host names and cgroup paths, but see the kernel's boot id and inodes.
    host = _read(Path("/proc/sys/kernel/random/boot_id")).strip() or platform.node()
    return hashlib.sha256(f"{host} {cgroup and cgroup.stat().st_ino}".encode()).hexdigest()[:16]


def configure_thread_pools() -> None:
    """Make the native libraries' thread pools sleep when idle, and fit them to this process's CPU limit.

    This sets environment variables such as OMP_NUM_THREADS, except those that the user has set. The thread
    counts are set only if this process may use fewer CPUs than the host has. The libraries read the variables
    once, so call this before torch or numpy is imported. Child processes inherit them.
    """
    defaults = dict(NO_SPINNING)
    if cpu_limit() < (os.cpu_count() or 1):
        defaults |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(compute_threads()))
    for name, value in defaults.items():
        if not os.environ.get(name):
            os.environ[name] = value


def _tightest_memory_limit() -> tuple[int, Path | None]:
    """Return this process's lowest memory limit in bytes, and the folder of the cgroup that sets it.

    The folder is None if no cgroup's limit is below the host's total memory.
    """
    limits: list[tuple[int, Path | None]] = [(psutil.virtual_memory().total, None)]
    for folder in reversed(list(_cgroup_folders("memory"))):  # Of equal limits, the outermost is shared.
        numbers = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        limits += [(number, folder) for number in numbers]
    return min(limits, key=lambda limit: limit[0])


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its visible ancestors, for cgroup v1 and v2."""
    paths: dict[str, PurePosixPath] = {}  # By the type of the file system that shows the hierarchy.
    for line in _read(PROC_SELF / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in _read(PROC_SELF / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind not in paths or (kind == "cgroup" and controller not in options):
            continue
        # A container mounts only a subtree, whose top is `root`. The kernel escapes spaces in octal.
        root, mount = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), each) for each in fields[3:5])
        path = paths[kind]
        if path.is_relative_to(root) and ".." not in (inner := path.relative_to(root)).parts:
            yield from (Path(mount, each) for each in (inner, *inner.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the positive numbers in the named files. A cgroup writes "max" or -1 for no limit."""
    words = [word for name in names for word in _read(folder / name).split()]
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Another operating system, the other cgroup version, or a controller that is off.
        return ""
