"""Simulates an NPU, so that the Ascend backend can be tested without one.

`wheel` imports the real torch_npu, whose schemas and Meta kernels validate every call. `attention`,
`products` and `rows` define stand-in kernels, which assert the documented limits and compute on CPU tensors,
and `stand_in` registers them. `runtime` replaces the device, its streams and its graphs. The backend's own
code runs unchanged.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from daybreak_engine.backends.ascend import backend, device
from tests.daybreak_engine.backends.ascend.check import (
    attention,  # noqa: F401  Importing it defines stand-ins.
    products,  # noqa: F401  Importing it defines stand-ins.
    rows,  # noqa: F401  Importing it defines stand-ins.
)
from tests.daybreak_engine.backends.ascend.check.runtime import Runtime
from tests.daybreak_engine.backends.ascend.check.stand_in import register
from tests.daybreak_engine.backends.ascend.check.wheel import import_torch_npu


@contextmanager
def checked_npu(tensors_on="cpu"):
    """Make `--device npu` use the simulated NPU, and yield its `Runtime`, which counts calls and captures."""
    import_torch_npu()
    register()
    runtime = Runtime()

    def open_device():
        # The patch is brief, because other libraries would otherwise try to use the NPU too.
        with patch.object(torch.npu, "is_available", lambda: True):
            assert device.open_device() == torch.device("npu", 0)
        return torch.device(tensors_on)

    with runtime.installed(), patch.object(backend, "open_device", open_device):
        yield runtime
