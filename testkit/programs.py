"""Finds the external programs that operations tests run. `.ci/run` installs them all."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / "build" / "tools"
DEBIAN = {"chromium": "chromium", "prometheus": "prometheus", "promtool": "prometheus"}
CONDA_FORGE = {
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "weed": "seaweedfs",
}


def find_program(name):
    """Return a program's path. If it is missing, fail the test, since a skip would look like a pass."""
    if path := shutil.which(name) or shutil.which(name, path=TOOLS / "bin"):
        return os.path.abspath(path)
    if name in DEBIAN:
        command = f"sudo apt-get install --no-install-recommends {DEBIAN[name]}"
    else:
        verb = "install" if (TOOLS / "conda-meta").exists() else "create"
        command = f"micromamba {verb} --prefix {TOOLS} --channel conda-forge {CONDA_FORGE[name]}"
    pytest.fail(f"This test needs {name}. Install it with: {command}", pytrace=False)
