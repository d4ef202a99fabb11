"""Counts the host's waits for the Ascend backend, on the simulated NPU."""

import pytest
import torch

from daybreak_engine.backends.ascend.backend import AscendBackend
from tests.daybreak_engine.backends.ascend.check import checked_npu
from tests.daybreak_engine.backends.host_waits import HostWaitTests, serve
from tests.daybreak_engine.backends.streams import Stream

pytestmark = pytest.mark.accelerator


@pytest.fixture(scope="module")
def served(checkpoint):
    def backend(accelerator):
        return AscendBackend(accelerator.device, accelerator)

    with checked_npu() as npu:
        served = serve(backend, torch.npu, npu.streams, dtype="bfloat16")
        yield lambda family: served(checkpoint(family, real_heads=True))


class TestOnAscend(HostWaitTests):
    def test_a_graph_update_must_wait_for_the_step_in_flight(self, served, monkeypatch):
        """This comes last, because it leaves the simulated device hung."""
        model = served("llama")
        monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
        with pytest.raises(AssertionError, match="wait for ever"):
            model.generate("greedy")
