"""Runs the real engine on a simulated device, and counts each step's host waits and downloaded bytes.

Each accelerator's tests inherit `HostWaitTests`. The device runs its work as late as it may, so the replies
also show whether a step that is enqueued ahead disturbs the one in flight.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import pytest

from daybreak.v1 import sequence_pb2
from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.accelerator import Accelerator
from daybreak_engine.backends.sampling_inputs import LOGPROBS_WIDTH
from daybreak_engine.engine import EngineCore
from daybreak_engine.layers.expert_load import ExpertLoad
from daybreak_engine.runner.persistent_batch import SequenceSpan, step_of
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.weights import loader
from daybreak_engine.worker.structured_output import GrammarMatcherFactory
from testkit.engine import make_runner, random_tokens
from tests.daybreak_engine.backends.device_memory import DEVICE, HOST, deferring
from tests.daybreak_engine.backends.streams import HostWait

LIMITS = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 16}
NEW_TOKENS = 4
SAMPLED = SamplingParams(NEW_TOKENS, temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, seed=1)
SAMPLING = {
    "greedy": SamplingParams(NEW_TOKENS, temperature=0),
    "sampled": SAMPLED,
    "penalties": SamplingParams(
        NEW_TOKENS, temperature=0, frequency_penalty=1, repetition_penalty=1.2, logit_bias={7: 3.0}
    ),
    "grammar": SamplingParams(NEW_TOKENS, temperature=1, seed=2),
    "logprobs": SamplingParams(NEW_TOKENS, temperature=0, logprobs=5),
}


@dataclass
class Served:
    """Holds a model's runner on the simulated device, and a second whose device does all work at once."""

    folder: Any
    streams: Any
    runner: Any
    plain_runner: Any

    def requests(self, kind):
        """Return two requests. The second's prompt takes two steps, and its last chunk shares a step."""
        requests = [EngineCoreRequest(random_tokens(length, length), SAMPLING[kind]) for length in (3, 19)]
        if kind != "grammar":
            return requests
        matchers = GrammarMatcherFactory(open_model(Settings(model=str(self.folder))))
        grammar = json.dumps({"grammars": [{"lark_grammar": "start: /[0-9]{40}/"}]})
        message = sequence_pb2.Sequence(sampling=sequence_pb2.Sampling(grammar=grammar))
        return [replace(request, grammar_matcher=matchers.build(message)) for request in requests]

    def expected(self, kind):
        return EngineCore(self.plain_runner, async_scheduling=False, **LIMITS).generate(self.requests(kind))

    def generate(self, kind):
        """Return the replies, the host's waits, and each step's (sampled positions, downloaded bytes)."""
        engine, streams, steps = EngineCore(self.runner, **LIMITS), self.streams, []
        start = self.runner.start

        def watched(step):
            samples = step.decoding.shape[1] + sum(chunk.num_samples for chunk in step.chunks)
            steps.append((samples, streams.downloaded_bytes))
            return start(step)

        streams.waits.clear()
        with deferring(streams), patch.object(self.runner, "start", watched):
            replies = engine.generate(self.requests(kind))
        ends = [before for _, before in steps[1:]] + [streams.downloaded_bytes]
        return (
            replies,
            list(streams.waits),
            [(n, end - before) for (n, before), end in zip(steps, ends, strict=True)],
        )


def serve(make_backend, runtime, streams, **options):
    """Return a function that gives a checkpoint's `Served`. `make_backend` takes an `Accelerator`."""
    made = {}

    def runner_on(device, folder):
        ops = make_backend(Accelerator(device, runtime))
        with patch.multiple(loader, open_backend=lambda _: ops, check_operators=lambda *_: None):
            return make_runner(folder, quantization="none", **LIMITS, **options)

    def served(folder):
        if folder not in made:
            plain_runner = runner_on(HOST, folder)
            with deferring(streams):
                made[folder] = Served(folder, streams, runner_on(DEVICE, folder), plain_runner)
        return made[folder]

    return served


class HostWaitTests:
    """Tests one accelerator. A subclass's module provides the `served` fixture, by calling `serve`."""

    @pytest.mark.parametrize(
        ("family", "kind"),
        [
            *(("llama", kind) for kind in SAMPLING),
            ("granitemoe", "greedy"),
            *(
                pytest.param(family, "greedy", marks=pytest.mark.long)
                for family in ("kimi_k31", "glm5_next", "qwen3_5_moe")
            ),
        ],
    )
    def test_a_step_waits_once_and_fetches_no_logits(self, served, family, kind):
        model = served(family)
        replies, waits, steps = model.generate(kind)
        assert replies == model.expected(kind)
        assert not [
            entry for entry in model.runner.fallbacks if "capture_graph" in entry or "sample" in entry
        ]
        assert [samples for samples, _ in steps] == [1, 2, 2, 2, 1]
        # Except at the end, the next step has been enqueued before the host waits.
        assert waits == [HostWait("event", "main", is_ahead=True)] * 4 + [HostWait("event", "main", False)]
        position_bytes = 4 + 4 * LOGPROBS_WIDTH * (kind == "logprobs")
        assert all(size == samples * position_bytes for samples, size in steps)

    def test_the_expert_counters_are_read_without_waiting_for_steps(self, served):
        model = served("granitemoe")
        with deferring(model.streams):
            model.runner.start(step_of([SequenceSpan([1, 2], 0, [0])]))
            model.streams.waits.clear()
            model.runner.usage()
            assert model.streams.compute.queue and {wait.stream for wait in model.streams.waits} == {"second"}

    def test_the_expert_counters_leave_out_padding(self, served):
        model = served("granitemoe")

        def counts():
            with deferring(model.streams):
                return model.runner.usage().expert_tokens.sum(1)

        before = counts()
        with deferring(model.streams), patch.object(model.runner, "_padded_sizes", [2]):
            model.runner.logits([SequenceSpan([1], 0, [0])])
        config = json.loads((model.folder / "config.json").read_text())
        assert set(counts() - before) == {config["num_experts_per_tok"]}

    def test_a_hidden_wait_is_counted(self, served, monkeypatch):
        monkeypatch.setattr(ExpertLoad, "set_num_tokens", lambda self, _: self._counts.sum().item())
        _, waits, steps = served("granitemoe").generate("greedy")
        assert len(waits) > len(steps) and not any(wait.is_ahead for wait in waits if wait.cause != "event")

    def test_a_staging_buffer_that_is_reused_too_early_changes_the_replies(self, served, monkeypatch):
        model, buffers, pinned = served("llama"), {}, Accelerator.pinned
        expected = model.expected("greedy")
        monkeypatch.setattr(
            Accelerator, "pinned", lambda *arguments: buffers.setdefault(arguments, pinned(*arguments))
        )
        with suppress(FloatingPointError):  # The engine raises it for logits that are not finite.
            assert model.generate("greedy")[0] != expected
