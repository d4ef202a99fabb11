"""The ascend backend without an NPU.

The real torch_npu is imported, so its own schemas and Meta kernels judge every call. Stand-ins then
assert the documented limits and compute on CPU tensors. Only the device itself is swapped.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from daybreak_engine.backends.ascend import backend, device
from tests.daybreak_engine.backends.ascend.check import (
    attention,  # noqa: F401  They define the stand-ins.
    products,  # noqa: F401  They define the stand-ins.
    rows,  # noqa: F401  They define the stand-ins.
)
from tests.daybreak_engine.backends.ascend.check.runtime import Runtime
from tests.daybreak_engine.backends.ascend.check.stand_in import register
from tests.daybreak_engine.backends.ascend.check.wheel import import_torch_npu


@contextmanager
def checked_npu(tensors_on="cpu"):
    """Within this, `--device npu` works. Gives the runtime, which keeps count of what was asked of it."""
    import_torch_npu()
    register()
    runtime = Runtime()

    def open_device():
        # Only here, or other libraries would take the NPU up too.
        with patch.object(torch.npu, "is_available", lambda: True):
            assert device.open_device() == torch.device("npu", 0)
        return torch.device(tensors_on)

    with runtime.installed(), patch.object(backend, "open_device", open_device):
        yield runtime
