"""Generates the typed Python stubs of protos/. With --check, it fails if they are stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("daybreak/v1")


def generate(out: Path) -> None:
    protos = sorted(str(path) for path in (ROOT / "protos" / PACKAGE).glob("*.proto"))
    outputs = [f"--{kind}_out={out}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    # protoc finds the mypy plugins on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
    result = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def stubs(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        generate(ROOT)
        return
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        if stubs(Path(folder)) != stubs(ROOT):
            sys.exit("The stubs in daybreak/v1 are stale. Run `make stubs` and commit the result.")


if __name__ == "__main__":
    main()
