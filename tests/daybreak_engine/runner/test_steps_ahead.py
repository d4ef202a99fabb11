"""Real models give the same bits with and without running a step ahead, on one device and on ranks."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from daybreak.v1 import sequence_pb2
from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.engine import EngineCore, RequestOutput
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.scheduler.step import PLACEHOLDER
from daybreak_engine.worker.structured_output import GrammarMatcherFactory
from testkit.engine import random_tokens, request_with_images
from testkit.parallel import settings_for
from tests.daybreak_engine.executor.test_processes import replicas_of

GRAMMAR = json.dumps({"grammars": [{"lark_grammar": 'start: ("ab" | "ba" "c")+ "d" /[a-c]{200}/'}]})
OPTIONS = [
    {},
    {"temperature": 1.0, "top_p": 0.9, "logprobs": 2},
    {"temperature": 0.7, "presence_penalty": 0.2, "logit_bias": dict.fromkeys([97, 98, 99], 20.0)},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "logprobs": 0, "prompt_logprobs": 1},
    {"temperature": 1.0, "min_tokens": 9, "stop_token_ids": frozenset(range(0, 256, 6)), "logprobs": 1},
]


def random_requests(settings, seed):
    """Return a request for each of `OPTIONS`, and two more that have a grammar.

    They arrive from last to first, and later arrivals are more urgent, so they preempt.
    """
    draw, matchers, requests = random.Random(seed), GrammarMatcherFactory(open_model(settings)), []
    for number, options in enumerate([*OPTIONS, *OPTIONS[1:3]]):
        prompt = random_tokens(draw.choice([0, 40])) + random_tokens(draw.randint(1, 50), seed + number + 1)
        grammar = sequence_pb2.Sampling(grammar=GRAMMAR if number >= len(OPTIONS) else "")
        message = sequence_pb2.Sequence(token_ids=prompt, prompt_length=len(prompt), sampling=grammar)
        sampling = SamplingParams(draw.randint(25, 45), seed=number, **options)
        requests.append(
            EngineCoreRequest(prompt, sampling, priority=number // 2, grammar_matcher=matchers.build(message))
        )
    return requests


def run(runner, requests, *, ahead, speculation=None, seed=0):
    """Run the requests, which arrive at random steps. Return their outputs, and the engine.

    If `ahead` is set, this also aborts requests of its own at random, and checks that steps did run ahead.
    """
    limits = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    engine = EngineCore(runner, **limits, async_scheduling=ahead, speculation=speculation)
    draw, outputs = random.Random(seed), {engine.prepare(each): RequestOutput() for each in requests}
    coming, bystander, start, placeholders = list(outputs), None, runner.start, []
    runner.start = lambda step: placeholders.append(PLACEHOLDER in step.decoding[3]) or start(step)
    while coming or engine.has_work:
        if coming and draw.random() < 0.3:
            engine.add(coming.pop())
        if ahead and bystander and draw.random() < 0.2:
            bystander = engine.abort(bystander)
        elif ahead and coming and not bystander:
            sampling = SamplingParams(99, frequency_penalty=1)
            engine.add(
                bystander := engine.prepare(EngineCoreRequest(random_tokens(9, len(coming)), sampling))
            )
        for update in engine.step().by_request():
            outputs.get(update.request, RequestOutput()).extend(update)
    del runner.start
    assert any(placeholders) == (ahead and runner.depth == 1)
    return [replace(output, cached_tokens=0) for output in outputs.values()], engine


@pytest.mark.parametrize("family", ["llama", "kimi_k31", pytest.param("glm5_next", marks=pytest.mark.long)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))])
def test_running_ahead_under_pressure_changes_no_bit(checkpoint, family, seed):
    settings = settings_for(checkpoint(family))
    runner = load_runner(settings, open_model(settings))
    expected, _ = run(runner, random_requests(settings, seed), ahead=False)
    assert {output.finish_reason for output in expected} == {"stop", "length"}
    runner.num_pages, preemptions = 6, 0
    for speculation in (None, Speculation(4, 1, 3)):
        requests = random_requests(settings, seed)
        outputs, engine = run(runner, requests, ahead=True, speculation=speculation, seed=seed)
        assert outputs == expected
        preemptions += engine.scheduler.preemptions
    assert preemptions and 0 < engine.num_accepted_tokens < engine.num_draft_tokens


def test_rows_keep_their_mrope_offsets(checkpoint):
    folder, sampling = checkpoint("qwen3_5_moe"), SamplingParams(12, logprobs=0)
    settings, request = settings_for(folder), request_with_images(folder, sampling)
    runner = load_runner(settings, open_model(settings))
    [reply, _], _ = run(runner, [request, EngineCoreRequest([1, 2], sampling)], ahead=True)
    # As a prompt, the same tokens get their positions from the images' grids, and not from a row's offset.
    whole = [*request.token_ids, *reply.token_ids]
    scoring = replace(request, token_ids=whole, sampling=SamplingParams(0, prompt_logprobs=0))
    [scored], _ = run(runner, [scoring], ahead=False)
    assert reply.logprobs == scored.prompt_logprobs[-12:]


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["tp2", "pp2", "tp2 cp2", "tp2 dp2 ep"])
def test_ranks_that_run_ahead_change_no_bit(checkpoint, kinds):
    settings = settings_for(checkpoint("kimi_k31"), kinds, async_scheduling=True)
    with replicas_of(settings) as replicas, ThreadPoolExecutor() as threads:

        def outputs(ahead):
            jobs = [
                threads.submit(run, replica, random_requests(settings, seed), ahead=ahead, seed=seed)
                for seed, replica in enumerate(replicas)
            ]
            return [job.result()[0] for job in jobs]

        assert outputs(ahead=True) == outputs(ahead=False)
