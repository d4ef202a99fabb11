"""Compares the VNNI and NEON kernels with the portable ones, emulating them with SIMDe and qemu."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import daybreak_engine

NATIVE = Path(daybreak_engine.__file__).parent / "backends/cpu/native"
DRIVER = Path(__file__).with_name("instruction_sets.cpp")
SIMDE = ["-DDAYBREAK_EMULATED", "-mavx2", "-mfma", "-mf16c"]

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="The host must be x86-64."),
]


def build(folder, compiler, instruction_set, flags, own_flags=()):
    """Compile instruction_sets.cpp with one instruction set's kernels, and return the program's path.

    `flags` apply to every source file, and `own_flags` only to that instruction set's.
    """
    sources = [
        NATIVE / f"isa/{instruction_set}.cpp",
        NATIVE / "isa/portable.cpp",
        NATIVE / "machine.cpp",
        NATIVE / "pool.cpp",
        DRIVER,
    ]

    def compile_one(source):
        options = ["-std=c++17", "-O1", "-ffp-contract=off", "-Wno-psabi", f"-I{NATIVE}", *flags]
        subprocess.run(
            [compiler, *options, *(own_flags if source is sources[0] else ()), "-c", source],
            cwd=folder,
            check=True,
        )
        return f"{source.stem}.o"

    with ThreadPoolExecutor(2) as threads:
        subprocess.run(
            [compiler, *threads.map(compile_one, sources), "-static", "-pthread"], cwd=folder, check=True
        )
    return folder / "a.out"


def assert_agreement(*command):
    """Run the program, and assert that every relative error that it prints is within tolerance."""
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    errors = {name: float(error) for name, error in map(str.split, lines)}
    assert len(errors) == 55
    # Between an expert's two matmuls, an 8-bit activation may round either way.
    assert not {
        name: error
        for name, error in errors.items()
        if not error < (1e-3 if name.startswith("experts") and name.endswith("x1") else 1e-5)
    }


def test_vnni_through_simde(tmp_path):
    header = Path(__file__).with_name("simde_intrinsics.h")
    assert_agreement(build(tmp_path, "c++", "vnni", SIMDE, ["-include", header]), "vnni")


def test_neon_under_qemu(tmp_path):
    assert shutil.which("qemu-aarch64"), "Install g++-aarch64-linux-gnu and qemu-user."
    program = build(tmp_path, "aarch64-linux-gnu-g++", "neon", [], ["-march=armv8.2-a+dotprod"])
    assert_agreement("qemu-aarch64", "-cpu", "max", program, "neon")
