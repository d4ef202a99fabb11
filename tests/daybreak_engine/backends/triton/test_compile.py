"""Tests that every kernel compiles and fits the GPU's resources, which the interpreter cannot show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.accelerator

ROOT = Path(__file__).parents[4]


@pytest.mark.parametrize(
    ("capability", "shared_kib", "extent"),
    [
        (90, 227, "quick"),
        pytest.param(90, 227, "all", marks=pytest.mark.long),
        pytest.param(89, 99, "all", marks=pytest.mark.long),  # The least shared memory of any supported GPU.
    ],
)
def test_the_kernels_compile(capability, shared_kib, extent, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.daybreak_engine.backends.triton.compile",
        str(capability),
        str(shared_kib),
        extent,
    ]
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    binaries = list(map(json.loads, subprocess.check_output(command, env=variables, cwd=ROOT).splitlines()))

    sources = "".join(file.read_text() for file in ROOT.glob("daybreak_engine/backends/triton/kernels/*.py"))
    assert {binary["kernel"] for binary in binaries} == set(re.findall(r"@kernel\ndef (\w+)", sources))
    # MLA in float32 needs more shared memory than small GPUs have. There, the probe switches it off.
    allowed = (
        {("float32", "latent_attention"), ("float32", "indexed_attention")} if shared_kib < 128 else set()
    )
    assert {
        (b["arithmetic"], b["operator"]) for b in binaries if b["shared_bytes"] > shared_kib << 10
    } <= allowed
    if capability == 90:
        fast = [binary for binary in binaries if binary["arithmetic"] != "float32"]
        assert not [binary for binary in fast if binary["spilled_bytes"]]
        for binary in (binary for binary in fast if binary["kernel"] in ("_multiply", "_attend", "_score")):
            assert "cp.async" in binary["instructions"], "Its loads must overlap its arithmetic."
            assert "wgmma" in binary["instructions"] or binary["kernel"] == "_attend"
