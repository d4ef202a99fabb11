"""The operators that models compute with, and the choice among their implementations."""

import importlib

import torch

from engine.backends.reference import Backend
from engine.backends.triton.device import find_gpu, is_interpreted, open_triton
from mesh.errors import SetupError
from mesh.settings import BackendName, Settings

__all__ = ["Backend", "backend_name", "open_backend"]

FASTEST: dict[str, BackendName] = {"auto": "cpu", "cpu": "cpu", "cuda": "triton", "npu": "ascend"}


def backend_name(settings: Settings) -> BackendName:
    return settings.backend or FASTEST[settings.device]


def open_backend(settings: Settings) -> Backend:
    """Never on another device than the one asked for."""
    name, device = backend_name(settings), settings.device
    if name == "triton" and is_interpreted():
        if device not in ("auto", "cpu"):
            raise SetupError(
                f"TRITON_INTERPRET would run the kernels on the CPU, not on --device {device}. Unset it."
            )
    elif name != "reference" and device != "auto" and FASTEST[device] != name:
        raise SetupError(f"The {name} back end cannot run on --device {device}. Leave one of the two out.")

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
    if name == "triton":
        return open_triton()
    return Backend(find_gpu() if device == "cuda" else torch.device("cpu"))
