"""Runs the accelerators' sampling tests on the Triton kernels."""

import pytest

from tests.daybreak_engine.backends.device_sampling import SamplingTests
from tests.daybreak_engine.backends.triton.helpers import HAS_GPU, make_backend, numerics_of

pytestmark = pytest.mark.accelerator


@pytest.fixture
def ops():
    return make_backend(numerics_of("float32"))


class TestOnTriton(SamplingTests):
    if not HAS_GPU:  # The interpreter is slow.
        draws, quick_cases = 256, ("plain", "bias then penalties")
