"""Creates a virtual environment with an editable install of Daybreak, for the Makefile.

    python3 scripts/install.py VENV [--dev]

It uses only the standard library and old syntax, so that it can run on an old Python and say what is wrong.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MIN_PYTHON = (3, 11)
# The newest release that pyproject.toml admits.
CPU_TORCH = "torch==2.13.0+cpu"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def succeeds(*command: object, text: str = "") -> bool:
    try:
        return (
            subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True).returncode == 0
        )
    except OSError:
        return False


def make_environment(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if succeeds(python, "-m", "pip", "--version"):
        return python
    if sys.version_info < MIN_PYTHON:
        sys.exit(
            f"Daybreak needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}. "
            "Name a newer one, as in `make run PYTHON=python3.12`."
        )
    print(f"Making a virtual environment in {venv}", flush=True)
    if subprocess.run([sys.executable, "-m", "venv", str(venv)]).returncode:
        sys.exit("Python could not make a virtual environment. On Debian or Ubuntu, install python3-venv.")
    return python


def check_compiler(python: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    check = [*compiler, "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    if not succeeds(*check, text="#include <optional>\nstd::optional<int> value;\n"):
        sys.exit(
            f"Daybreak's kernels need a C++17 compiler, and `{compiler[0]}` is missing or too old. "
            "Set CXX, or install one: `sudo apt install g++`, `sudo dnf install gcc-c++` or "
            "`xcode-select --install`."
        )
    has_headers = "import os, sysconfig; os.stat(sysconfig.get_path('include') + '/Python.h')"
    if not succeeds(python, "-c", has_headers):
        sys.exit(
            "Python's headers are missing. Install python3-dev (Debian, Ubuntu) or python3-devel (Fedora)."
        )


def prefer_cpu_torch(python: Path) -> None:
    """Install torch's CPU build on a Linux host without an NVIDIA GPU.

    The default build brings gigabytes of CUDA libraries.
    """
    has_gpu = os.path.exists("/dev/nvidiactl") or (
        shutil.which("nvidia-smi") and succeeds("nvidia-smi", "-L")
    )
    if sys.platform != "linux" or has_gpu or succeeds(python, "-m", "pip", "show", "torch"):
        return
    print("No NVIDIA GPU here, so installing torch's CPU build", flush=True)
    install = [python, "-m", "pip", "install", "--no-deps", "--retries", "1", "--timeout", "10", CPU_TORCH]
    # Pip's own sources come first: they may be a mirror or a folder of wheels.
    if not succeeds(*install) and not succeeds(*install, "--index-url", CPU_TORCH_INDEX):
        print("That build cannot be had. Taking the default one, which is larger and also works.", flush=True)


def compile_bytecode(python: Path, dev: bool) -> None:
    """Compile the modules that Daybreak imports. All of torch and transformers would double the wait."""
    modules = "daybreak_cli.main, daybreak_cli.launcher.startup, gateway.service, decode_svc.service"
    modules += ", daybreak_engine.runner.model_runner"
    if dev:
        modules += ", openai, pytest, transformers.modeling_utils, transformers.processing_utils"
    succeeds(python, "-c", f"import sys; sys.dont_write_bytecode = False; import {modules}")


def build_inputs() -> str:
    """Return a digest of the files whose changes need a reinstall: the build's config and the C++ code."""
    native = [path for path in (ROOT / "daybreak_engine").rglob("*") if path.suffix in (".cpp", ".h")]
    digest = hashlib.sha256(bytes(ROOT))
    for path in sorted([ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *native]):
        digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def main() -> None:
    venv, dev = Path(sys.argv[1]).absolute(), "--dev" in sys.argv
    stamp, inputs = venv / "daybreak-installed", build_inputs()
    installed = stamp.read_text().split() if stamp.exists() else []
    if inputs in installed and (not dev or "dev" in installed):
        return
    python = make_environment(venv)
    check_compiler(python)
    prefer_cpu_torch(python)
    print(
        "Installing Daybreak and compiling its kernels. The first time, this takes a few minutes.", flush=True
    )
    install = [str(python), "-m", "pip", "install", "--quiet", "--no-compile", "--editable"]
    if subprocess.run([*install, ".[dev]" if dev else "."], cwd=ROOT).returncode:
        sys.exit("The installation failed; pip's message is above. Run make again once that is mended.")
    compile_bytecode(python, dev)
    stamp.write_text(f"{inputs} dev" if dev else inputs)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
