"""Counts the host's waits for the Ascend backend, on the simulated NPU."""

from dataclasses import replace

import pytest
import torch

from daybreak_engine.backends.ascend.backend import AscendBackend
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import random_tokens
from tests.daybreak_engine.backends.ascend.check import checked_npu
from tests.daybreak_engine.backends.device_memory import deferring
from tests.daybreak_engine.backends.host_waits import LIMITS, SAMPLED, HostWaitTests, serve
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
    @pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_moe", marks=pytest.mark.long)])
    def test_prefix_hits_and_reused_pages_keep_their_order_without_a_wait(self, served, family):
        """Requests that share a prefix take turns in two rows, so pages and slots are copied and reused.

        The Triton backend shares this code, but its interpreter is too slow for so many steps.
        """
        model, prefix = served(family), random_tokens(70)
        requests = [
            EngineCoreRequest(prefix + random_tokens(5 + 7 * n, n), replace(SAMPLED, max_tokens=2 + n % 3))
            for n in range(5)
        ]

        def generate(runner):
            return EngineCore(runner, state_checkpoint_stride=32, **LIMITS).generate(requests)

        expected = generate(model.plain_runner)
        with deferring(model.streams):
            model.streams.waits.clear()
            assert generate(model.runner) == expected
        assert any(reply.cached_tokens for reply in expected)
        assert {(wait.cause, wait.stream) for wait in model.streams.waits} == {("event", "main")}

    def test_a_graph_update_must_wait_for_the_step_in_flight(self, served, monkeypatch):
        """This comes last, because it leaves the simulated device hung."""
        model = served("llama")
        monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
        with pytest.raises(AssertionError, match="wait for ever"):
            model.generate("greedy")
