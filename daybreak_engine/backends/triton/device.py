"""Finds the GPU and opens the Triton backend, or raises an error that says what is missing.

Triton is imported only after the other requirements have been checked.
"""

import importlib.util
import os
import warnings

import torch

from daybreak_core.errors import SetupError
from daybreak_engine.backends.reference import Backend

MIN_CAPABILITY = (8, 0)  # Ampere is the first architecture whose tensor cores support bfloat16.


def is_interpreted() -> bool:
    """Return whether `TRITON_INTERPRET` is on, parsing the variable as Triton does."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_gpu() -> torch.device:
    """Return the current CUDA device, or raise a `SetupError` with the cause and a remedy."""
    if not torch.version.cuda:
        release = torch.__version__.partition("+")[0]
        raise _setup_error(
            f"torch {torch.__version__} was built without CUDA",
            f"Install the CUDA build (`pip install 'torch==={release}'`), which brings Triton",
        )
    with warnings.catch_warnings(record=True) as caught:  # Torch reports a driver error as a warning.
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and not caught:
            raise _setup_error(
                f"torch sees no GPU, with CUDA_VISIBLE_DEVICES={visible!r}", "Correct or unset it"
            )
        raise _setup_error(
            _first_line(caught[0].message) if caught else "torch finds no GPU or no NVIDIA driver",
            f"Check that `nvidia-smi` lists a GPU and CUDA {torch.version.cuda} or later (a container "
            "needs `--gpus all`)",
        )
    return torch.device("cuda", torch.cuda.current_device())


def open_triton() -> Backend:
    """Open the backend on the current GPU, or on the CPU if Triton's interpreter is on.

    Raise a `SetupError` if there is no GPU of Ampere or later, or if Triton is missing or cannot start.
    """
    device = torch.device("cpu") if is_interpreted() else find_gpu()
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY:
        raise _setup_error(
            f"the {torch.cuda.get_device_name(device)} has compute capability {found[0]}.{found[1]}, "
            "and the kernels need 8.0 (Ampere) or later",
            "Choose another GPU with CUDA_VISIBLE_DEVICES",
        )
    if importlib.util.find_spec("triton") is None:
        raise _setup_error("Triton is not installed", "Install torch's CUDA build again, which brings it")

    import triton

    from daybreak_engine.backends.triton.backend import TritonBackend
    from daybreak_engine.backends.triton.kernels.common import H100, GpuProperties

    if device.type == "cpu":  # The interpreter runs programs one at a time, so it is given few SMs to fill.
        return TritonBackend(device, GpuProperties(4, H100.shared_bytes))
    try:
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    except Exception as error:  # Triton compiles a C launcher on first use, which can fail in many ways.
        raise _setup_error(
            f"Triton cannot start ({_first_line(error)})",
            "It needs a C compiler and Python's headers: `sudo apt install gcc python3-dev`",
        ) from error
    return TritonBackend(
        device, GpuProperties(properties["multiprocessor_count"], properties["max_shared_mem"])
    )


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")


def _setup_error(cause: str, remedy: str) -> SetupError:
    return SetupError(f"Cannot use --device cuda: {cause}. {remedy}, or use --device cpu.")
