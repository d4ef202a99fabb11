"""Reports the versions of the drivers and libraries that a backend depends on.

None of those libraries is imported here, since importing one may be what fails.
"""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from daybreak_cli.tools.doctor.report import DoctorReport
from daybreak_core.host.resources import cpu_limit, memory_limit

ASCEND_ROOT = Path("/usr/local/Ascend")


def installed(package: str) -> str | None:
    """Return the installed version of a Python package, or None if it is not installed."""
    found = next(iter(importlib.metadata.distributions(name=package)), None)
    return found.version if found else None


def check_host(report: DoctorReport) -> None:
    """Report the versions of Daybreak, the system, Python and torch, and the usable CPUs and memory."""
    report.check("daybreak", installed("daybreak") or "run from source")
    usable = f"{cpu_limit()} of {os.cpu_count()} CPUs and {memory_limit() / 2**30:.0f} GiB usable"
    report.check("system", f"{platform.platform()}, {usable}")
    report.check("Python", platform.python_version())
    if version := installed("torch"):
        report.check("torch", version)
    else:
        report.check("torch", "not installed. Install Daybreak again.", "FAIL")


def check_cuda(report: DoctorReport) -> None:
    """Report the NVIDIA driver and GPUs, Triton's version, and the C compiler that Triton needs."""
    query = [
        "nvidia-smi",
        "--query-gpu=driver_version,name,compute_cap,memory.total",
        "--format=csv,noheader",
    ]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        report.check("driver", "nvidia-smi is missing or does not answer", "note")
    else:
        lines = (answer.stdout + answer.stderr).strip().splitlines()
        report.check("driver", "; ".join(dict.fromkeys(lines)), "note" if answer.returncode else "ok")
    version = installed("triton")
    report.check(
        "triton", version or "not installed. Torch's CUDA build brings it.", "ok" if version else "FAIL"
    )
    if compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        report.check("C compiler", compiler)
    else:
        report.check("C compiler", "none, and Triton needs one for its launcher. Install gcc.", "note")


def check_ascend(report: DoctorReport, root: Path = ASCEND_ROOT) -> None:
    """Report the versions of the Ascend driver, CANN and torch_npu.

    A torch_npu that is missing or is made for another torch release is a failure. A missing driver or CANN
    version is only a note, because the device itself is tried next.
    """
    if version := _version_in(root / "driver" / "version.info"):
        report.check("driver", version)
    else:
        report.check("driver", f"no {root}/driver/version.info. Install the driver, or mount it.", "note")

    if home := os.environ.get("ASCEND_HOME_PATH"):
        version = _version_in(Path(home, f"{platform.machine()}-linux", "ascend_toolkit_install.info"))
        report.check("CANN", f"{version or 'of unknown version'} in {home}", "ok" if version else "note")
    else:
        script = next(root.glob("*/set_env.sh"), None)
        remedy = f"Run `source {script}`" if script else "Install CANN, and source its set_env.sh"
        report.check("CANN", f"ASCEND_HOME_PATH is not set. {remedy}.", "note")

    version, release = installed("torch-npu"), _release(installed("torch") or "")
    if version is None:
        report.check("torch_npu", 'not installed. Run `pip install ".[ascend]"`.', "FAIL")
    elif _release(version) != release:
        remedy = f"Run `pip install 'torch-npu=={release}.*'`"
        report.check("torch_npu", f"{version} is not made for torch {release}. {remedy}.", "FAIL")
    else:
        report.check("torch_npu", version)


def _release(version: str) -> str:
    """Return a version's first three numbers, such as "2.10.0" for "2.10.0+cpu"."""
    return ".".join(version.partition("+")[0].split(".")[:3])


def _version_in(file: Path) -> str | None:
    """Return the value of a file's `version=` line, or None if the file or the line is missing."""
    try:
        found = re.search(r"^version=(\S+)", file.read_text(errors="replace"), re.IGNORECASE | re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None
