"""Runs the accelerators' sampling tests on the Ascend backend's tensor code."""

import pytest

from daybreak_core.settings import Settings
from daybreak_engine.backends import open_backend
from daybreak_engine.backends.ascend import sampling
from tests.daybreak_engine.backends.device_sampling import SamplingTests

pytestmark = pytest.mark.accelerator


@pytest.fixture
def ops(npu, monkeypatch):
    monkeypatch.setattr(sampling, "NOISE_VALUES", 10_000)  # So that small batches are cut into parts too.
    return open_backend(Settings(device="npu"))


class TestOnAscend(SamplingTests):
    pass
