"""Loading needs the packed weights and about one layer, however large the checkpoint is."""

import subprocess
import sys

import pytest

from testkit.checkpoints import write_checkpoint

# Prints by how many bytes the process's peak rose above what it held before loading.
LOAD = """
import pathlib, re, sys
from testkit.engine import make_runner

def memory(field):
    return int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024

warm_up, folder = map(pathlib.Path, sys.argv[1:])
make_runner(warm_up, quantization="w4a8")
before = memory("VmRSS")
make_runner(folder, quantization="w4a8")
print(memory("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_peak_memory(checkpoint, tmp_path):
    folder = write_checkpoint("kimi_linear", tmp_path / "model", size="small")
    line = [sys.executable, "-c", LOAD, checkpoint("kimi_linear"), folder]
    rise = int(subprocess.run(line, capture_output=True, check=True).stdout)
    packed = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.pack"))
    layer = (folder / "model.safetensors").stat().st_size / 8
    print(f"Rise {rise}, packed {packed}, layer {layer}")
    assert rise < packed + 1.5 * layer
