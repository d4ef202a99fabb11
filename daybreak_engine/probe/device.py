"""Runs a short kernel self-test that needs no model, so that `--device auto` picks only a working device."""

import sys

import torch

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_core.settings.serialization import decode_settings
from daybreak_core.telemetry.logs import configure_logging
from daybreak_engine.backends import open_backend
from daybreak_engine.numerics import Numerics
from daybreak_engine.probe import switch_off_failures
from daybreak_engine.probe.cases import CASES

# These cases cover launching kernels on the device, and copying KV blocks to and from it.
OPERATORS = ("add", "rms_norm", "pools")


def probe_device(settings: Settings) -> None:
    """Open the device in `settings`, test a few kernels and KV cache copies, and raise if it is unusable.

    The results are compared with the reference on the CPU. A `SetupError` is raised if the device cannot be
    opened, if the copies fail, or if an operator fails in plain torch too. A kernel that fails where plain
    torch works is only logged.
    """
    numerics = Numerics("none", None, torch.bfloat16)
    try:
        ops = open_backend(settings)
        ops.prepare(numerics)
        switch_off_failures(ops, numerics, [case for case in CASES if case.operator in OPERATORS])
    # Driver errors, such as a device that is out of memory or in exclusive mode.
    except RuntimeError as error:
        raise SetupError(f"Cannot use --device {settings.device}: {error}") from error


def main() -> None:
    """Test whether a device works, as the entry point of the child process that `--device auto` starts.

    The settings are read from stdin. On failure, print the reason to stdout and exit with status 1.
    """
    settings = decode_settings(sys.stdin.buffer.read())
    configure_logging("probe", settings.log_format)

    try:
        probe_device(settings)
    except SetupError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
