"""Compiles the kernels that the probe's cases launch, without a GPU, and prints a JSON line for each.

    python -m tests.daybreak_engine.backends.triton.compile CAPABILITY SHARED_KIB quick|all

It follows Triton's own launch path as far as the binary, so it compiles the same variants as a real run.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from daybreak_core.architectures.layers import Routing
from daybreak_engine.backends.triton.backend import TritonBackend
from daybreak_engine.backends.triton.kernels.common import GpuProperties
from daybreak_engine.probe import CASES, cases, shapes_of
from daybreak_engine.probe.cases import Case
from daybreak_engine.probe.inputs import Inputs
from quant.schemes import Precision
from tests.daybreak_engine.backends.triton.helpers import numerics_of

# Extra cases for the largest sizes in published models, and for tiles that the probe's two shapes miss.
LARGE = [
    Case("fused_add_norm", "", partial(cases.fused_add_norm, width=7168), has_weights=True),
    Case(
        "linear",
        "",
        partial(cases.linear, precision=Precision.ANY, outputs=64, inputs=18432),
        has_weights=True,
    ),
    Case("linear", "", lambda make: _with_rows(make, 32), has_weights=True),
    Case("linear", "", lambda make: _with_rows(make, 64), has_weights=True),
    Case("select_experts", "", partial(cases.select_experts, routing=Routing(16, True), experts=896)),
    Case(
        "select_experts",
        "",
        partial(cases.select_experts, routing=Routing(8, True, True, 2.5, 8, 4), experts=256),
    ),
    Case("paged_attention", "", partial(cases.paged_attention, heads=16, key_heads=1, size=256)),
    Case("latent_attention", "", partial(cases.latent_attention, heads=128, top_k=2048, indexed=True)),
    Case("indexer_topk", "", partial(cases.indexer_topk, pool=1, count=2048, heads=64)),
]


READ_INT8_PAGES = ("reshape_and_cache", "paged_attention", "latent_attention")


def _with_rows(make, rows):
    make.rows = rows
    return cases.linear(make, Precision.ANY)


class AbsentDriver:
    """Stands in for Triton's CUDA driver, and reports a GPU of the given compute capability."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(capability):
    """Patch Triton to compile kernels without running them, and return a list that collects the binaries."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    binaries, run = [], JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **options: binaries.append(
        run(self, *args, warmup=True, **options)
    )
    return binaries


def describe(binary):
    """Return a binary's use of registers and shared memory, and which key instructions it contains."""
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


def chosen_cases(is_quick):
    """Yield the (arithmetic, case) pairs to compile.

    A quick run has one case for each operator, and the matmul in each weight format.
    """
    if is_quick:
        firsts = {case.operator: case for case in CASES[::-1]}
        yield from (("bfloat16", case) for case in firsts.values())
        yield from (
            ("bfloat16+int8", firsts[operator]) for operator in ("reshape_and_cache", "paged_attention")
        )
        yield from (("w8a8", case) for case in CASES if case.operator == "linear" and not case.variant)
        yield from (("w4a16", case) for case in CASES if case.operator == "linear" and not case.variant)
        yield from (("w4a16", case) for case in CASES if case.variant == "zero points")
        return
    for arithmetic in ("bfloat16", "float32", "w8a8", "w4a16"):
        yield from ((arithmetic, case) for case in CASES + LARGE if case.has_weights or arithmetic[0] != "w")
    yield from (("bfloat16+int8", case) for case in CASES + LARGE if case.operator in READ_INT8_PAGES)


def main(capability, shared_kib, extent):
    binaries, seen = compile_instead_of_launching(int(capability)), set()
    ops = TritonBackend(torch.device("cpu"), GpuProperties(132, int(shared_kib) << 10))
    for arithmetic, case in chosen_cases(extent == "quick"):
        for shape in shapes_of(case):
            case.build(Inputs(ops, numerics_of(arithmetic), shape.spans, shape.rows))()
        for binary in set(binaries) - seen:
            print(
                json.dumps({"arithmetic": arithmetic, "operator": case.operator} | describe(binary)),
                flush=True,
            )
        seen.update(binaries)


if __name__ == "__main__":
    main(*sys.argv[1:])
