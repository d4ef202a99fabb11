from dataclasses import replace

import torch

from daybreak_engine.numerics import Numerics

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
ON_TRITON = {"device": "cuda"} if HAS_GPU else {"backend": "triton"}


def numerics_of(name):
    """Return the `Numerics` for a scheme (with bfloat16) or an unquantized dtype.

    The suffix "+int8" selects an int8 KV cache.
    """
    if name.endswith("+int8"):
        return replace(numerics_of(name.removesuffix("+int8")), int8_kv=True)
    if name.startswith("w"):
        return Numerics(name, None, torch.bfloat16)
    return Numerics("none", getattr(torch, name), getattr(torch, name))


def make_backend(numerics, num_sms=None, accelerator=None):
    """Return a prepared Triton backend. A lower `num_sms` means fewer splits, and 0 means none."""
    from daybreak_engine.backends.triton.backend import TritonBackend
    from daybreak_engine.backends.triton.device import open_triton
    from daybreak_engine.backends.triton.kernels.common import GpuProperties

    ops = open_triton()
    if num_sms is not None:
        ops = TritonBackend(ops.device, GpuProperties(num_sms, 99 << 10), accelerator)
    ops.prepare(numerics)
    return ops
