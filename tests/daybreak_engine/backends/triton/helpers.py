from dataclasses import replace

import torch

from daybreak_engine.numerics import Numerics

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
ON_TRITON = {"device": "cuda"} if HAS_GPU else {"backend": "triton"}


def numerics_of(name):
    """A scheme with bfloat16, or a type with no quantization. "+int8" after either is the KV cache's."""
    if name.endswith("+int8"):
        return replace(numerics_of(name.removesuffix("+int8")), int8_kv=True)
    if name.startswith("w"):
        return Numerics(name, None, torch.bfloat16)
    return Numerics("none", getattr(torch, name), getattr(torch, name))


def make_backend(numerics, processors=None, accelerator=None):
    """Fewer processors mean fewer splits. With 0 there are none."""
    from daybreak_engine.backends.triton.backend import TritonBackend
    from daybreak_engine.backends.triton.device import open_triton
    from daybreak_engine.backends.triton.kernels.common import Card

    ops = open_triton()
    if processors is not None:
        ops = TritonBackend(ops.device, Card(processors, 99 << 10), accelerator)
    ops.prepare(numerics)
    return ops
