"""Tests `--device auto` on a host that has an NPU driver."""

import os

import pytest

from daybreak_core.settings import Settings
from daybreak_engine.backends import open_backend
from tests.daybreak_engine.backends.ascend.helpers import with_checked_npu

pytestmark = pytest.mark.accelerator


def test_auto_picks_the_npu_once_its_probe_passes(npu, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", with_checked_npu())  # The probe runs in a child process.
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/davinci_manager" or exists(path))
    assert open_backend(Settings()).name == "ascend"
