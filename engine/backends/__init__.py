"""The operators that models compute with, and the choice among their implementations."""

import torch

from engine.backends.reference import Backend
from mesh.errors import SetupError
from mesh.settings import Settings

__all__ = ["Backend", "open_backend"]


def open_backend(settings: Settings) -> Backend:
    if settings.device in ("auto", "cpu") and settings.backend != "reference":
        from engine.backends.cpu.backend import CpuBackend

        return CpuBackend(settings.threads or torch.get_num_threads(), settings.instruction_set)
    if settings.instruction_set != "auto":
        raise SetupError("--instruction-set is for the cpu back end, which is not in use. Leave it out.")
    if settings.device in ("auto", "cpu"):
        return Backend(torch.device("cpu"))
    if settings.device == "npu":
        raise SetupError(
            "--device npu needs the Ascend back end, which this version lacks. Use --device cpu."
        )
    if settings.backend == "cpu":
        raise SetupError("The cpu back end cannot run on --device cuda. Leave one of the two out.")
    if not torch.cuda.is_available():
        cause = "no GPU or driver was found" if torch.version.cuda else "this torch was built without CUDA"
        raise SetupError(f"Cannot use --device cuda: {cause}. Mend that, or use --device cpu.")
    return Backend(torch.device("cuda"))
