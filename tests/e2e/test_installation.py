"""Checks that `daybreak serve` works from outside the repository once installed in a new environment."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from scripts.install import make_environment, prefer_cpu_torch
from testkit.mesh.processes import daybreak

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]


def wheel(folder):
    """Build the wheel into `folder`, check that it holds every tracked file, and return its path."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    [built] = folder.glob("daybreak-*.whl")
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"][
        "packages"
    ]
    listing = ["git", "-C", ROOT, "ls-files", *packages, ":!*.cpp", ":!*.h"]
    with zipfile.ZipFile(built) as archive:  # This covers web pages, scripts and hardware profiles too.
        assert set(subprocess.check_output(listing, text=True).split()) <= set(archive.namelist())
    return built


def git_url(_):
    """Return the repository's URL, from which pip installs what is committed and not the working tree."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_daybreak_serves(source, tmp_path, start_mesh, checkpoint):
    python = make_environment(tmp_path / "venv")
    prefer_cpu_torch(python)
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", source(tmp_path)], check=True)
    command = (python.with_name("daybreak"),)
    assert daybreak("--version", command=command).stdout.split()[1][0].isdigit()
    # Imitate a user who has not activated the environment, so its redis-server is not on PATH.
    with start_mesh(checkpoint("idefics3"), command=command, PATH="/usr/bin:/bin") as mesh:
        assert mesh.complete("Hi")["usage"]["completion_tokens"] == 8
        assert {service["backend"] for service in mesh.services("decode")} == {"cpu"}
