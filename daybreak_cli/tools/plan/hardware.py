"""Loads hardware profiles, which give the memory size and the speeds that `daybreak plan` predicts from.

A profile is a built-in TOML file, a user's own file, or a measurement of this machine.
"""

import hashlib
import json
import logging
import os
import platform
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import psutil
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from daybreak_core.errors import SetupError
from daybreak_core.host.resources import cpu_limit, memory_limit
from daybreak_core.settings import Settings
from daybreak_core.text import read_text

log = logging.getLogger(__name__)

PROFILES = Path(__file__).with_name("profiles")
LOCAL = "local"
MEASUREMENT_VERSION = 3  # Increase this when the microbenchmark or the kernels' speed changes.
# If other processes used more than this fraction of the cores, a measurement is used once and not cached.
MAX_DISTURBANCE = 0.25

Arithmetic = Literal["float", "w8a8", "w8a16", "w4a16", "w4a8", "attention"]
Amount = Annotated[float, Field(ge=1e-6, le=1e9)]
Delay = Annotated[float, Field(ge=0, le=1e9)]
Efficiency = Annotated[float, Field(ge=1e-3, le=1)]


def _require_float(rates: dict[Arithmetic, float]) -> dict[Arithmetic, float]:
    if "float" not in rates:
        raise ValueError("it needs `float`, which also stands for the kinds that are left out")
    return rates


class Hardware(BaseModel):
    """Describes a device for `daybreak plan`: its memory size, arithmetic rates, bandwidths and overheads.

    docs/planning.md explains each field. Rates are for one device and one direction. `compute_efficiency` and
    `bandwidth_efficiency` are the attainable fractions of the peak compute, memory and link rates. Neither
    applies to `transfer_gb_per_second`, the KV transfer rate, whose default was measured on two CPU cores. If
    unset, the state and activation bandwidths are the memory's, and the link bandwidth is the network's.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    version: Literal[1]
    name: str
    device: Literal["cpu", "cuda", "npu"]
    devices_per_host: Annotated[int, Field(ge=1, le=64)] = 1
    threads: Annotated[int, Field(ge=1)] | None = None
    memory_gib: Amount
    runtime_gib: Delay = 1.0
    store_gib: Amount = 256.0

    tera_operations: Annotated[dict[Arithmetic, Amount], AfterValidator(_require_float)]
    memory_gb_per_second: Amount
    state_gb_per_second: Amount | None = None
    activation_gb_per_second: Amount | None = None
    link_gb_per_second: Amount | None = None
    pairwise_links: bool = False
    network_gb_per_second: Amount = 1.25
    transfer_gb_per_second: Amount = 1.5
    compute_efficiency: Efficiency = 0.5
    bandwidth_efficiency: Efficiency = 0.7

    recorded_call_microseconds: Delay = 5.0
    eager_call_microseconds: Delay = 25.0
    collective_microseconds: Delay = 20.0
    step_microseconds: Delay = 500.0
    # A worker's host time for one token. The local profile includes sampling, the gateway and the client.
    token_microseconds: Delay = 20.0

    sources: dict[str, str] = {}


def profile_names() -> list[str]:
    """Return the names of the built-in profiles."""
    return sorted(path.stem for path in PROFILES.glob("*.toml"))


def load_hardware(name: str, settings: Settings, remeasure: bool = False) -> Hardware:
    """Return the profile for `--hardware`, which is "local", a built-in profile's name or a file's path.

    "local" benchmarks this machine, unless a measurement is cached and `remeasure` is false. With any other
    name, `remeasure` or `settings.threads` raises SetupError, as does a missing or invalid file.
    """
    if name == LOCAL:
        return _local_profile(settings, remeasure)
    for flag, is_given in (("--remeasure", remeasure), ("--threads", settings.threads)):
        if is_given:
            raise SetupError(f"{flag} is for this machine, and --hardware is {name}. Leave one out.")
    path = PROFILES / f"{name}.toml" if name in profile_names() else Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise SetupError(
            f"--hardware is {name!r}, which is not a file. Give a TOML file, or one of: "
            f"{', '.join([LOCAL, *profile_names()])}."
        )
    try:
        return Hardware.model_validate(tomllib.loads(read_text(path, "--hardware")))
    except tomllib.TOMLDecodeError as error:
        reason = f"it is not valid TOML ({error})"
    except ValidationError as error:
        reason = "; ".join(
            f"`{'.'.join(map(str, fault['loc']))}`: {fault['msg'].removeprefix('Value error, ').lower()}"
            for fault in error.errors()
        )
    raise SetupError(f"{path} is not a hardware profile: {reason}. Start from one of those in {PROFILES}.")


def _local_profile(settings: Settings, remeasure: bool) -> Hardware:
    """Return this machine's cached profile, or measure it and cache the result.

    `remeasure` ignores the cached profile. A measurement is not cached if other programs used more than
    `MAX_DISTURBANCE` of the cores. The cache key covers the machine and the thread count, because a cache
    folder may be shared or moved. A cached profile is accurate only while the machine's load stays the same.
    """
    identity = MEASUREMENT_VERSION, platform.uname(), cpu_limit(), memory_limit(), settings.threads
    path = (
        settings.cache_dir / "hardware" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"
    )
    try:
        if not remeasure:
            return Hardware.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        pass
    log.info("Measuring this machine, which takes a few seconds")
    hardware, disturbance = _measure(settings.threads)
    if disturbance > MAX_DISTURBANCE:
        log.warning(
            "Other programs used %.0f%% of the cores, so it is slower than it could be", disturbance * 100
        )
        return hardware
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(hardware.model_dump_json(indent=2))
        partial.replace(path)
    except OSError as error:
        log.warning("Cannot keep the measurement in %s: %s. See --cache-dir", path.parent, error.strerror)
    return hardware


def _measure(threads: int | None) -> tuple[Hardware, float]:
    """Benchmark this machine. Return its hardware profile, and the fraction of the CPU that others used.

    The fraction says how much other programs disturbed the measurement. The benchmark runs in a child
    process, so that the child's resident size approximates that of a worker with no model loaded.
    """
    command = [sys.executable, "-P", "-m", "daybreak_cli.tools.plan.microbenchmark", str(threads or 0)]
    psutil.cpu_percent()
    before = os.times()
    child = subprocess.run(command, capture_output=True, text=True)
    after, busy = os.times(), psutil.cpu_percent() / 100
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise SetupError(
            f"Measuring this machine failed ({reason}). Run `daybreak doctor`, or give --hardware."
        )
    own = (sum(after[:4]) - sum(before[:4])) / (after.elapsed - before.elapsed) / (os.cpu_count() or 1)
    return Hardware.model_validate(json.loads(child.stdout)), busy - own
