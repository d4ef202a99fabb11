"""Opens the NPU, or raises an error that says what is missing."""

import importlib
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch

from daybreak_core.errors import SetupError

# The values of `get_soc_version` for the A2, A3 and 950. Other chips lack most of the operators.
CHIPS = (*range(220, 230), *range(250, 270))
CPU_BUILD = "Install the CPU build of torch in its place, as docs/ascend.md shows."


def open_device() -> torch.device:
    """Select and configure the current NPU, or raise a `SetupError` with the cause and a remedy."""
    runtime = _import_torch_npu().npu
    try:
        if not runtime.is_available():
            raise _setup_error(
                "no NPU was found. Check that `npu-smi info` lists one, that a container has the "
                "/dev/davinci* devices, and that ASCEND_RT_VISIBLE_DEVICES names one that exists."
            )
        device = torch.device("npu", runtime.current_device())
        runtime.set_device(device)
        if runtime.get_soc_version() not in CHIPS:
            raise _setup_error(
                f"{runtime.get_device_name(device)} lacks operators that this backend needs. "
                "Use an Atlas A2 or A3 or an Ascend 950, or --device cpu."
            )
        runtime.set_compile_mode(jit_compile=False)  # Otherwise each new shape may be compiled.
        runtime.config.allow_internal_format = True  # Lets weights use the tiled NZ format.
    except RuntimeError as error:
        raise _setup_error(
            f"the NPU did not start ({_summary(error)}). Check `npu-smi info`, and that the driver and "
            "CANN are of the versions that torch_npu asks for."
        ) from error
    return device


def _import_torch_npu() -> Any:
    if find_spec("torch_npu") is None:
        raise _setup_error('torch_npu is not installed. Run pip install ".[ascend]" in Daybreak\'s folder.')
    try:
        return importlib.import_module("torch_npu")
    except Exception as error:  # torch_npu's checks of CANN raise a plain Exception.
        raise _setup_error(_explain_import(error)) from error


def _explain_import(error: Exception) -> str:
    """Return the likely reason that importing torch_npu failed, with a remedy."""
    if torch.version.cuda or torch.version.hip:
        return f"torch_npu does not work with a torch that was built for GPUs. {CPU_BUILD}"
    release = torch.__version__.split("+")[0]
    for package in metadata.distributions(name="torch_npu"):
        if package.version.split(".")[:3] != release.split(".")[:3]:
            return (
                f"torch_npu {package.version} was not built for torch {release}. "
                f'Run pip install "torch-npu=={release}.*".'
            )
    return (
        f"torch_npu could not load CANN ({_summary(error.__cause__ or error)}). Install the CANN toolkit and "
        "its operators, and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh` first."
    )


def _summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _setup_error(reason: str) -> SetupError:
    return SetupError(f"Cannot use --device npu: {reason}")
