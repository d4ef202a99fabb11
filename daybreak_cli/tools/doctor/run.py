"""Runs the checks of `daybreak doctor` in order: the host, the network, and then the device."""

from dataclasses import replace

from daybreak_cli.tools.doctor import network, software
from daybreak_cli.tools.doctor.report import DoctorReport
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.auto_device import accelerator_candidates


def run_doctor(settings: Settings) -> bool:
    """Check the host, Redis, the ports and the device, print each result, and return whether none failed."""
    report = DoctorReport()
    report.heading("Host")
    software.check_host(report)
    network.check_redis(report, settings.redis)
    network.check_ports(report, settings)
    report.heading("Device")
    _check_device(report, settings)
    report.conclude()
    return not report.has_failed


def _check_device(report: DoctorReport, settings: Settings) -> None:
    """Check the device's driver and libraries, and then the backend's operators."""
    # `serve` would fall back to the CPU, which hides the very fault that this command is run to find.
    if candidates := accelerator_candidates(settings):
        report.check("device", f"--device auto tries {candidates[0]}, and uses the CPU if that fails")
        settings = replace(settings, device=candidates[0])
    if settings.device == "npu" or settings.backend == "ascend":
        software.check_ascend(report)
    elif settings.device == "cuda" or settings.backend == "triton":
        software.check_cuda(report)
    try:
        from daybreak_cli.tools.doctor.operators import check_operators
    except Exception as error:  # Torch imports torch_npu by itself, and that fails without CANN.
        report.check("torch", f"cannot be imported: {error.__cause__ or error}", "FAIL")
        return
    try:
        check_operators(report, settings)
    except SetupError as error:
        report.check("backend", str(error), "FAIL")
