"""The operators that models compute with, and the choice among their implementations."""

import importlib
import os

import torch

from engine.backends.reference import Backend
from mesh.errors import SetupError
from mesh.settings import BackendName, Settings

__all__ = ["Backend", "backend_name", "open_backend"]

FASTEST: dict[str, BackendName] = {"auto": "cpu", "cpu": "cpu", "cuda": "triton", "npu": "ascend"}


def backend_name(settings: Settings) -> BackendName:
    return settings.backend or FASTEST[settings.device]


def open_backend(settings: Settings) -> Backend:
    """Never on another device than the one asked for."""
    name, device = backend_name(settings), settings.device
    # Triton reads this variable in the same way.
    interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if name == "triton" and interpreted:
        if device not in ("auto", "cpu"):
            raise SetupError(
                f"TRITON_INTERPRET would run the kernels on the CPU, not on --device {device}. Unset it."
            )
        device = "cpu"
    elif name != "reference" and device != "auto" and FASTEST[device] != name:
        raise SetupError(f"The {name} back end cannot run on --device {device}. Leave one of the two out.")
    elif name == "triton":
        device = "cuda"

    if name == "cpu":
        from engine.backends.cpu.backend import CpuBackend

        return CpuBackend(settings.threads or torch.get_num_threads(), settings.instruction_set)
    if settings.instruction_set != "auto":
        raise SetupError("--instruction-set is for the cpu back end, which is not in use. Leave it out.")
    if name == "ascend" or device == "npu":
        try:
            ascend: Backend = importlib.import_module("engine.backends.ascend.backend").open_ascend(settings)
        except ModuleNotFoundError as error:
            raise SetupError(f"The Ascend back end lacks {error.name}. Use --device cpu.") from error
        return ascend if name == "ascend" else Backend(ascend.device)
    if device == "cuda" and not torch.cuda.is_available():
        cause = "no GPU or driver was found" if torch.version.cuda else "this torch was built without CUDA"
        raise SetupError(f"Cannot use --device cuda: {cause}. Mend that, or use --device cpu.")
    return Backend(torch.device("cuda" if device == "cuda" else "cpu"))
