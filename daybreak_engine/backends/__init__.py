"""Holds the model's tensor operators (norms, matmuls, attention) and one implementation for each device.

`reference.Backend` defines every operator in plain torch, with help from `attention`, `delta_rule`, `paging`
and `sampling`. The `cpu`, `triton` and `ascend` packages subclass `Backend`, and override operators with
faster kernels. `forward_batch` defines the inputs of a forward pass, and `sampling_inputs` those of sampling.
`graphs` holds the graph capture code that GPUs and NPUs share.
"""

import torch

from daybreak_core.errors import SetupError
from daybreak_core.settings import BackendName, Settings
from daybreak_engine.auto_device import resolve_device
from daybreak_engine.backends.reference import Backend
from daybreak_engine.backends.triton.device import find_gpu, is_interpreted, open_triton

__all__ = ["Backend", "open_backend"]

FASTEST: dict[str, BackendName] = {"auto": "cpu", "cpu": "cpu", "cuda": "triton", "npu": "ascend"}


def open_backend(settings: Settings) -> Backend:
    """Create the operator backend (cpu, triton, ascend or reference) that `--device` and `--backend` select.

    With `--device auto` and no `--backend`, `resolve_device` first probes the accelerators, and may choose
    the CPU. Raise a `SetupError` if the selected device cannot be used, or if the flags conflict.
    """
    settings = resolve_device(settings)
    name, device = settings.backend or FASTEST[settings.device], settings.device
    if name == "triton" and is_interpreted():
        if device not in ("auto", "cpu"):
            raise SetupError(
                f"TRITON_INTERPRET would run the kernels on the CPU, not on --device {device}. Unset it."
            )
    elif name != "reference" and device != "auto" and FASTEST[device] != name:
        raise SetupError(f"The {name} backend cannot run on --device {device}. Leave one of the two out.")

    if name == "cpu":
        from daybreak_engine.backends.cpu.backend import CpuBackend

        return CpuBackend(
            settings.threads or torch.get_num_threads(), settings.instruction_set, settings.latent_pool_dir
        )
    if settings.instruction_set != "auto":
        raise SetupError("--instruction-set is for the cpu backend, which is not in use. Leave it out.")
    if name == "ascend" or device == "npu":
        from daybreak_engine.backends.ascend.backend import open_ascend

        ascend = open_ascend(settings)
        return ascend if name == "ascend" else Backend(ascend.device)
    if name == "triton":
        return open_triton()
    return Backend(find_gpu() if device == "cuda" else torch.device("cpu"))
