"""Counts the host's waits for the Triton backend, on the stand-in for CUDA."""

import pytest

from tests.daybreak_engine.backends.host_waits import HostWaitTests, serve
from tests.daybreak_engine.backends.triton import cuda_stand_in
from tests.daybreak_engine.backends.triton.helpers import HAS_GPU

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(HAS_GPU, reason="The simulated device needs Triton's interpreter."),
]


@pytest.fixture(scope="module")
def served(checkpoint):
    from daybreak_engine.backends.triton.backend import TritonBackend
    from daybreak_engine.backends.triton.kernels.common import GpuProperties

    def backend(accelerator):
        return TritonBackend(accelerator.device, GpuProperties(0, 99 << 10), accelerator)

    runtime = cuda_stand_in.cuda()
    served = serve(backend, runtime, runtime.streams, dtype="float32")
    return lambda family: served(checkpoint(family))


class TestOnCuda(HostWaitTests):
    pass
