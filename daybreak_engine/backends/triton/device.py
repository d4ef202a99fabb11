"""Finding the GPU, or saying what is missing. Triton is imported only once the rest is in place."""

import importlib.util
import os
import warnings

import torch

from daybreak_core.errors import SetupError
from daybreak_engine.backends.reference import Backend

OLDEST_CAPABILITY = (8, 0)  # The first with bfloat16 on its tensor cores.


def is_interpreted() -> bool:
    """Triton reads the variable in the same way."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_gpu() -> torch.device:
    if not torch.version.cuda:
        release = torch.__version__.partition("+")[0]
        raise _refusal(
            f"torch {torch.__version__} was built without CUDA",
            f"Install the CUDA build (`pip install 'torch==={release}'`), which brings Triton",
        )
    with warnings.catch_warnings(record=True) as caught:  # Torch gives the driver's error as a warning.
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and not caught:
            raise _refusal(f"torch sees no GPU, with CUDA_VISIBLE_DEVICES={visible!r}", "Correct or unset it")
        raise _refusal(
            _first_line(caught[0].message) if caught else "torch finds no GPU or no NVIDIA driver",
            f"Check that `nvidia-smi` lists a GPU and CUDA {torch.version.cuda} or later (a container "
            "needs `--gpus all`)",
        )
    return torch.device("cuda", torch.cuda.current_device())


def open_triton() -> Backend:
    device = torch.device("cpu") if is_interpreted() else find_gpu()
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        raise _refusal(
            f"the {torch.cuda.get_device_name(device)} has compute capability {found[0]}.{found[1]}, "
            "and the kernels need 8.0 (Ampere) or later",
            "Choose another GPU with CUDA_VISIBLE_DEVICES",
        )
    if importlib.util.find_spec("triton") is None:
        raise _refusal("Triton is not installed", "Install torch's CUDA build again, which brings it")

    import triton

    from daybreak_engine.backends.triton.backend import TritonBackend
    from daybreak_engine.backends.triton.kernels.common import H100, Card

    if device.type == "cpu":  # The interpreter runs programs in turn, so it gains nothing from many.
        return TritonBackend(device, Card(4, H100.shared_bytes))
    try:
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    except Exception as error:  # Its first use compiles a launcher, which fails in many ways.
        raise _refusal(
            f"Triton cannot start ({_first_line(error)})",
            "It needs a C compiler and Python's headers: `sudo apt install gcc python3-dev`",
        ) from error
    return TritonBackend(device, Card(properties["multiprocessor_count"], properties["max_shared_mem"]))


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")


def _refusal(cause: str, remedy: str) -> SetupError:
    return SetupError(f"Cannot use --device cuda: {cause}. {remedy}, or use --device cpu.")
