"""Triton's own launch path up to the binary, for a GPU that is not there. Not for the interpreter."""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(capability):
    """From now on, each launch adds its binary to the list that is returned."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    binaries, run = [], JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **options: binaries.append(
        run(self, *args, warmup=True, **options)
    )
    return binaries


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": binary.name,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": binary.metadata.shared,
        "instructions": [name for name in ("wgmma", "mma.sync", "cp.async") if name in binary.asm["ptx"]],
    }
