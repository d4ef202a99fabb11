"""Resolves `--device auto`, without importing torch into the calling process."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from typing import Literal

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import encode_settings

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda", "npu"]

# The files whose presence shows that a device's driver is loaded. /dev/dxg is the GPU under WSL, and
# /dev/nvhost-gpu the GPU of a Jetson.
DEVICE_FILES: dict[Device, tuple[str, ...]] = {
    "cuda": ("/dev/nvidiactl", "/dev/dxg", "/dev/nvhost-gpu"),
    "npu": ("/dev/davinci_manager",),
}
PROBE_COMMAND = (sys.executable, "-P", "-m", "daybreak_engine.probe.device")
PROBE_TIMEOUT_SECONDS = 300


def accelerator_candidates(settings: Settings) -> list[Device]:
    """Return the accelerators that `--device auto` should probe: those whose driver is present.

    The list is empty if the settings choose a device or backend, or have an option that only the CPU
    supports.
    """
    wants_cpu = settings.latent_pool_dir or settings.instruction_set != "auto"
    if settings.device != "auto" or settings.backend or wants_cpu:
        return []
    return [device for device, files in DEVICE_FILES.items() if any(map(os.path.exists, files))]


def resolve_device(settings: Settings) -> Settings:
    """Return the settings with `--device auto` replaced by the first working accelerator, or by `cpu`.

    An accelerator works if it passes a short test, the probe. The probe runs in a child process, which gives
    back the device's memory and may crash or hang harmlessly. Choosing an accelerator also turns
    disaggregated prefill off, unless the user asked for it. Settings that name a device or a backend, or are
    for a gateway or a KV store, are returned unchanged. A command calls this function once, so that its
    checks, its workers and their restarts all use one device.

    With --role or --nnodes, SetupError is raised if accelerators were probed and all failed, instead of
    falling back to the CPU. Such a worker runs together with other processes. On the CPU it would get another
    default quantization scheme, and a gateway uses only workers whose schemes agree.
    """
    if settings.device != "auto" or settings.backend or settings.role in ("gateway", "kvstore"):
        return settings
    candidates = accelerator_candidates(settings)
    for device in candidates:
        log.info("Probing --device %s", device)
        candidate = replace(settings, device=device)
        if (fault := _probe_in_child(candidate)) is None:
            return _without_default_split(candidate)
        if (settings.role or settings.nnodes > 1) and device == candidates[-1]:
            raise SetupError(
                f"--device {device} failed its probe. {fault} To use the CPU, give --device cpu."
            )
        log.warning("--device auto leaves out %s, which failed its probe. %s", device, fault)
    return replace(settings, device="cpu")


def _without_default_split(settings: Settings) -> Settings:
    """Return the settings with disaggregated prefill turned off, unless the user asked for it.

    This is the default on accelerators. All the workers that one `daybreak serve` starts use the same
    accelerators, so a separate prefill worker would load a second copy of the weights onto them, and halve
    each worker's memory.
    """
    if settings.prefill is None and settings.role is None and settings.route != "split":
        return replace(settings, prefill=0)
    return settings


def _probe_in_child(settings: Settings) -> str | None:
    """Test `settings.device` in a child process, and return the error message, or None if it works."""
    encoded = encode_settings(settings)
    try:
        child = subprocess.run(
            PROBE_COMMAND, input=encoded, stdout=subprocess.PIPE, timeout=PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"The device did not answer within {PROBE_TIMEOUT_SECONDS} s."
    if child.returncode:
        return child.stdout.decode(errors="replace").strip() or f"It ended with status {child.returncode}."
    return None
