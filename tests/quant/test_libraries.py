"""Daybreak reads what each format's own library writes, and transformers reads what Daybreak writes."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from testkit.engine import all_logits, make_runner
from tests.daybreak_engine.calibration.test_quantize import prose, quantize
from tests.quant.formats import convert, fp8

pytestmark = pytest.mark.long

PACKAGES = [
    ["llmcompressor==0.15.0", f"torch=={torch.__version__.partition('+')[0]}"],
    ["easydict", "einops", "pygtrie", "scipy", "wcmatch", "setuptools", "wheel"],
    ["--no-deps", "--no-build-isolation", "auto-gptq==0.7.1", "autoawq==0.2.9", "msmodelslim==26.1.0"],
]
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
INT8 = {"num_bits": 8, "strategy": "channel"}
DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
STATIC = {"num_bits": 8, "strategy": "tensor", "dynamic": False, "symmetric": False}
FP8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]}
# Tolerances between two implementations, as the median error divided by the logits' standard deviation. 8-bit
# activations never round quite alike, and transformers dequantizes experts in their scales' 16-bit type.
EXACT, BFLOAT16, ROUNDED = 2e-5, 0.003, 0.025

# Name: the family, the function of libraries.py, its options, and the tolerance.
THEIRS = {
    "W4A16": ("llama", "llm_compressor", {"weights": INT4}, EXACT),
    "W4A16 by GPTQ": ("llama", "llm_compressor", {"weights": INT4, "calibrated": True}, EXACT),
    "W4A16, zero points": ("llama", "llm_compressor", {"weights": INT4 | {"symmetric": False}}, EXACT),
    "W4A16, rotated": ("llama", "llm_compressor", {"weights": INT4, "rotation": 64, "is_read": False}, EXACT),
    "W8A16": ("llama", "llm_compressor", {"weights": INT8}, EXACT),
    "W8A8": ("llama", "llm_compressor", {"weights": INT8, "inputs": DYNAMIC}, ROUNDED),
    "W8A8, static": ("llama", "llm_compressor", {"weights": INT8, "inputs": STATIC}, ROUNDED),
    "W4A8": ("llama", "llm_compressor", {"weights": INT4, "inputs": DYNAMIC}, ROUNDED),
    "FP8": ("llama", "llm_compressor", {"weights": FP8}, EXACT),
    "MoE W4A16": ("qwen3_moe", "llm_compressor", {"weights": INT4}, EXACT),
    "MoE W8A8": ("qwen3_moe", "llm_compressor", {"weights": INT8, "inputs": DYNAMIC}, ROUNDED),
    "Granite W4A16": ("granitemoe", "llm_compressor", {"weights": INT4, "is_read": False}, EXACT),
    "GPTQ": ("llama", "auto_gptq", {"symmetric": True, "reordered": False}, EXACT),
    "GPTQ, reordered": ("llama", "auto_gptq", {"symmetric": False, "reordered": True}, EXACT),
    "AWQ": ("llama", "autoawq", {}, EXACT),
    "ModelSlim W8A16": ("qwen2", "modelslim", {"kind": "W8A16"}, EXACT),
    **{
        f"ModelSlim {kind}": ("qwen2", "modelslim", {"kind": kind}, ROUNDED)
        for kind in ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")
    },
}
# Name: the family, the scheme, the recipe's options, and the tolerance.
OURS = {
    "our w4a16": ("llama", "w4a16", {}, EXACT),
    "our w4a16, tied": ("qwen2", "w4a16", {}, EXACT),
    "our w4a16, vision": ("idefics3", "w4a16", {}, EXACT),
    "our w4a8": ("llama", "w4a8", {}, ROUNDED),
    "our w8a8": ("llama", "w8a8", {"rotates": False}, ROUNDED),
    "our w8a8, rotated": ("llama", "w8a8", {}, ROUNDED),
    "our MoE w4a16": ("qwen3_moe", "w4a16", {}, BFLOAT16),
    "our MoE w8a8": ("qwen3_moe", "w8a8", {"rotates": False}, ROUNDED),
}


@pytest.fixture(scope="module")
def python(pytestconfig):
    """Return the Python of an environment with this torch and the older transformers of llm-compressor."""
    folder = pytestconfig.cache.mkdir("quantization-libraries")
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != repr(PACKAGES):
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(
            sysconfig.get_path("purelib")
        )
        for packages in PACKAGES:
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
        stamp.write_text(repr(PACKAGES))
    return python


@pytest.fixture(scope="module")
def folders(checkpoint, python, tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    folders = {name: root / str(number) for number, name in enumerate(THEIRS | OURS)}
    jobs = [
        [call, checkpoint(family), folders[name], options]
        for name, (family, call, options, _) in THEIRS.items()
    ]
    (text := root / "text").write_text(prose(1000, seed=0))
    for name, (family, scheme, options, _) in OURS.items():
        quantize(checkpoint(family), folders[name], scheme, text, **options)
    folders["block FP8"], _ = convert(checkpoint("llama"), root, fp8((32, 32)))
    jobs += [["read", folders[name], folders[name], {}] for name in (*OURS, "block FP8")]
    # `read` patches transformers for these.
    jobs.sort(key=lambda job: job[2] in (folders["MoE W8A8"], folders["our MoE w8a8"]))
    (root / "jobs").write_text(json.dumps(jobs, default=str))
    subprocess.run([python, "-I", Path(__file__).with_name("libraries.py"), root / "jobs"], check=True)
    return folders


@pytest.mark.parametrize("name", [*THEIRS, *OURS, "block FP8"])
def test_both_read_the_same_model(folders, name):
    folder, tolerance = folders[name], (THEIRS | OURS).get(name, [EXACT])[-1]
    assert not (error := Path(f"{folder}.error")).exists(), error.read_text()
    theirs = load_file(folder / "logits.safetensors")
    ours = all_logits(make_runner(folder, quantization="none", dtype="float32"), theirs["tokens"].tolist())
    assert (ours - theirs["logits"]).abs().median() < tolerance * ours.std()
