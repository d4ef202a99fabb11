"""Structured output is the same after a change of worker, with draft tokens, and on several ranks."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from daybreak.v1 import sequence_pb2
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from daybreak_engine.engine import EngineCore, RequestOutput
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler import step_builder
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.worker.structured_output import GrammarMatcherFactory
from testkit.checkpoints import TOKEN_ID
from testkit.engine import random_tokens
from testkit.parallel import settings_for
from testkit.schemas import SCHEMAS
from tests.daybreak_engine.executor.test_processes import engine_on, replicas_of
from tests.daybreak_engine.runner.test_speculation import drafts_from

EOS = TOKEN_ID["<|eos|>"]
END_OF_REASONING = list(b"</t>")
LIMITS = {"max_model_len": 1024, "max_num_seqs": 64, "max_num_batched_tokens": 512}
NAMES = ("order", "owner", "tree")
COMPACT = {"x-guidance": {"whitespace_flexible": False}}


class Setting:
    def __init__(self, folder):
        self.folder, settings = folder, settings_for(folder)
        model = open_model(settings)
        self.runner, self.matchers = load_runner(settings, model), GrammarMatcherFactory(model)
        self.tokenizer = load_tokenizer(model)

    def request(self, grammar, seed, reply=()):
        prompt = random_tokens(150, seed)
        message = sequence_pb2.Sequence(
            token_ids=[*prompt, *reply], prompt_length=150, sampling=sequence_pb2.Sampling(grammar=grammar)
        )
        sampling = SamplingParams(600, temperature=1, top_p=0.9, seed=seed, stop_token_ids=frozenset([EOS]))
        return EngineCoreRequest(
            message.token_ids, sampling, 150, grammar_matcher=self.matchers.build(message)
        )

    def with_budget(self, tokens, **options):
        """Return a request whose prompt has opened a reasoning that END_OF_REASONING closes."""
        budget = sequence_pb2.ReasoningBudget(tokens=tokens, end_token_ids=END_OF_REASONING)
        message = sequence_pb2.Sequence(
            token_ids=[5, 6], prompt_length=2, sampling=sequence_pb2.Sampling(reasoning_budget=budget)
        )
        sampling = SamplingParams(30, temperature=1, **options)
        return EngineCoreRequest([5, 6], sampling, grammar_matcher=self.matchers.build(message))

    def requests(self, replies=((), (), ())):
        grammars = (json.dumps({"grammars": [{"json_schema": SCHEMAS[name] | COMPACT}]}) for name in NAMES)
        return list(map(self.request, grammars, range(3), replies))


@pytest.fixture(scope="module")
def setting(checkpoint):
    return Setting(checkpoint("llama"))


@pytest.fixture(scope="module")
def undisturbed(setting):
    return tokens_of(engine_on(setting.runner).generate(setting.requests()))


def tokens_of(replies):
    return [reply.token_ids for reply in replies]


def test_a_random_model_writes_valid_json(setting, undisturbed):
    for name, (*reply, end) in zip(NAMES, undisturbed, strict=True):
        assert end == EOS
        jsonschema.validate(json.loads(setting.tokenizer.decode(reply)), SCHEMAS[name])


def test_another_worker_goes_on_from_the_tokens_alone(setting, undisturbed):
    halves = [reply[: len(reply) // 2] for reply in undisturbed]
    rests = tokens_of(engine_on(setting.runner).generate(setting.requests(halves)))
    assert [half + rest for half, rest in zip(halves, rests, strict=True)] == undisturbed


def test_drafts_and_preemption_change_no_token(setting, undisturbed, monkeypatch):
    requests = setting.requests()
    wholes = [[*request.token_ids, *reply] for request, reply in zip(requests, undisturbed, strict=True)]
    monkeypatch.setattr(step_builder, "propose_drafts", drafts_from(wholes, 0.2, random.Random(0)))
    monkeypatch.setattr(setting.runner, "num_pages", 17)
    pressed = EngineCore(setting.runner, speculation=Speculation(7, 1, 3), **LIMITS)
    assert tokens_of(pressed.generate(requests)) == undisturbed
    assert 0 < pressed.num_accepted_tokens < pressed.num_draft_tokens and pressed.scheduler.preemptions


def test_a_grammar_that_fails_half_way_ends_only_its_own_reply(setting, undisturbed):
    running = engine_on(setting.runner)
    dead_end = setting.request('start: "ab" loop\nloop: "c" again\nagain: again "d"', 9)
    failing, sound = (running.prepare(request) for request in (dead_end, setting.requests()[0]))
    reply, errors = RequestOutput(), []
    for sequence in (failing, sound):
        running.add(sequence)
    while running.has_work:
        for update in running.step().by_request():
            if update.request is sound:
                reply.extend(update)
            elif update.error or update.finish_reason:
                errors.append(update.error)
    assert [error.code for error in errors] == ["grammar_failed"]
    assert reply.token_ids == undisturbed[0] and running.kv_cache_manager.blocks_held == 0


def test_a_reply_that_does_not_fit_its_grammar_is_refused(setting):
    with pytest.raises(RequestError, match="grammar"):
        setting.request('start: "ab"', 0, b"x")


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("budget", [0, 10])
def test_a_reasoning_budget_needs_bitmasks_only_while_it_ends_the_reasoning(
    setting, monkeypatch, budget, ahead
):
    request, bitmasks, sample = setting.with_budget(budget), [], setting.runner.sample
    engine = EngineCore(setting.runner, async_scheduling=ahead, **LIMITS)
    (free,) = tokens_of(engine.generate([replace(request, grammar_matcher=None)]))
    monkeypatch.setattr(setting.runner, "sample", lambda bitmask: sample(bitmasks.append(bitmask) or bitmask))
    (reply,) = tokens_of(engine.generate([request]))
    assert len(reply) == 30 and reply[: budget + 4] == free[:budget] + END_OF_REASONING
    # The bitmask after the marker is the one that finds the reasoning ended.
    assert [n for n, each in enumerate(bitmasks) if each is not None] == list(range(budget, budget + 5))


@pytest.mark.parametrize("has_drafts", [False, True])
def test_a_forced_token_that_min_tokens_bans_is_the_requests_error(setting, monkeypatch, has_drafts):
    engine = EngineCore(setting.runner, speculation=Speculation(7, 1, 3) if has_drafts else None, **LIMITS)
    stops = frozenset([EOS, END_OF_REASONING[1]])
    (reply,) = engine.generate([setting.with_budget(5, min_tokens=6, stop_token_ids=stops)])
    assert (reply.token_ids[5:], reply.finish_reason) == (END_OF_REASONING[:2], "stop")
    wholes = [[5, 6, *reply.token_ids, *[0] * 30]]
    monkeypatch.setattr(step_builder, "propose_drafts", drafts_from(wholes, 0, random.Random(0)))
    with pytest.raises(RequestError, match="Lower `min_tokens` to 6"):
        engine.generate([setting.with_budget(5, min_tokens=7, stop_token_ids=stops)])


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["tp2", "pp2"])
def test_masks_reach_the_rank_that_samples(setting, undisturbed, kinds):
    with replicas_of(settings_for(setting.folder, kinds)) as (replica,):
        free = replace(setting.requests()[0], grammar_matcher=None, sampling=SamplingParams(20))
        assert tokens_of(engine_on(replica).generate([free, *setting.requests()]))[1:] == undisturbed
