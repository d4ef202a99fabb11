"""Scheduling a step ahead changes no token and no logprob, and a step's size does not grow with contexts."""

import random
from dataclasses import replace

import numpy as np
import pytest

from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.engine import EngineCore, RequestOutput
from daybreak_engine.executor.rank_socket import encode
from daybreak_engine.scheduler import step_builder
from daybreak_engine.scheduler.request import EngineCoreRequest, RequestStatus
from kvstore.keys import BLOCK_TOKENS
from testkit.toy_runner import MODULUS, VOCAB, ToyRunner, expected_prompt_logprobs, expected_reply


def engine_ahead(*, seqs=8, budget=64, context=1 << 20, speculation=None, on_cache_change=None, **runner):
    return EngineCore(
        ToyRunner(**runner),
        max_model_len=context,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        state_checkpoint_stride=64,
        speculation=speculation,
        async_scheduling=True,
        on_cache_change=on_cache_change or (lambda *change: None),
    )


def start(engine, prompt, max_tokens, **fields):
    engine.add(request := engine.prepare(EngineCoreRequest(prompt, SamplingParams(max_tokens), **fields)))
    return request


def outputs_until_idle(engine):
    while engine.has_work:
        yield from engine.step().by_request()


def allows(output, token):
    """Define a grammar in which the allowed tokens depend on the token before."""
    return (token + (output[-1] if len(output) else 0)) % 3 == 0


class ToyMatcher:
    """Stands in for a `GrammarMatcher`, with the grammar of `allows`."""

    bitmask_bytes, error = 32, None

    def may_restrict(self, num_output_tokens):
        return True

    def compute_bitmask(self, output, drafts):
        outputs = [[*output[-1:].tolist(), *drafts[:count]] for count in range(len(drafts) + 1)]
        return np.packbits([allows(each, np.arange(256)) for each in outputs], axis=1, bitorder="little")


def state_after(tokens):
    state = 0
    for token in tokens:
        state = (3 * state + token) % MODULUS
    return state


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_events_gives_the_undisturbed_tokens(seed, monkeypatch):
    draw = random.Random(seed)
    slots, page_tokens = draw.choice([0, 0, 3, 12]), draw.choice([32, 128])
    engine = engine_ahead(
        seqs=draw.choice([1, 3, 8]),
        budget=draw.choice([5, 17, 64]),
        speculation=draw.choice([None, None, Speculation(4, 1, 3)]),
        num_slots=slots,
        page_tokens=page_tokens,
        pool_tokens=draw.choice([512, 512, 2048]),
    )
    live, history, arrivals = {}, [draw.choices(range(VOCAB), k=200)], 12

    def propose(tokens, index, settings, count):
        whole = next(whole for request, (whole, _) in live.items() if request.ngram_index is index)
        right = (whole[len(tokens) :] + [0] * count)[: count * (draw.random() < 0.5)]
        return np.array([(token + (draw.random() < 0.15)) % VOCAB for token in right], np.int32)

    def arrive():
        prompt = draw.choice(history)[: draw.randint(1, 200)] + draw.choices(
            range(VOCAB), k=draw.randrange(3)
        )
        stops, has_grammar = frozenset(draw.sample(range(VOCAB), draw.choice([0, 6]))), draw.random() < 0.3
        sampling = SamplingParams(
            draw.randint(0, 90),
            min_tokens=draw.choice([0, 20]),
            stop_token_ids=stops,
            logprobs=draw.choice([None, None, 0]),
            prompt_logprobs=draw.choice([None, None, 0]),
        )
        reply = expected_reply(prompt, sampling.max_tokens, slots=slots, allows=has_grammar and allows)
        ends = (n + 1 for n, token in enumerate(reply) if token in stops and n >= sampling.min_tokens)
        matcher = ToyMatcher() if has_grammar else None
        request = EngineCoreRequest(prompt, sampling, priority=draw.randrange(3), grammar_matcher=matcher)
        engine.add(request := engine.prepare(request))
        live[request] = prompt + reply[: next(ends, None)], RequestOutput()

    def check(update):
        request, (whole, reply) = update.request, live[update.request]
        assert update.offset == len(reply.token_ids)
        reply.extend(update)
        prompt, sampling = whole[: request.prompt_length], request.sampling
        assert prompt + reply.token_ids == whole[: request.num_tokens]
        if update.held_for_transfer:
            assert (len(update.token_ids), request.next_position) == (1, request.num_tokens - 1)
            assert not slots or engine.runner.slots[request.slot] == state_after(request.tokens[:-1].tolist())
            engine.abort(request)
        elif update.finish_reason:
            assert request.num_tokens == len(whole)
            if sampling.logprobs is not None:
                assert [-entry.logprob for entry in reply.logprobs] == reply.token_ids
            if sampling.prompt_logprobs is not None:
                assert [entry.logprob for entry in reply.prompt_logprobs] == expected_prompt_logprobs(prompt)
            history.append(whole)  # Later prompts hit what this request left in the cache.

    monkeypatch.setattr(step_builder, "propose_drafts", propose)
    while arrivals or live:
        if arrivals and (not live or draw.random() < 0.1):
            arrivals -= 1
            arrive()
        assert engine.has_work
        for update in engine.step().by_request():
            check(update)
        if live and draw.random() < 0.01:
            engine.abort(draw.choice(list(live)))
        if live and draw.random() < 0.01:
            draw.choice(list(live)).hold_for_transfer = True
        for request in [request for request in live if request.status is RequestStatus.FINISHED]:
            del live[request]
    assert not list(outputs_until_idle(engine))
    assert (engine.kv_cache_manager.blocks_held, engine.kv_cache_manager.slots.available) == (0, slots)
    assert engine.runner.num_placeholders > 0


def test_each_call_starts_a_step_and_returns_the_one_before():
    engine = engine_ahead()
    request = start(engine, [5, 7], 4)
    progress = [(len(engine.step()), len(engine.runner.steps), request.num_output_tokens) for _ in range(5)]
    assert progress == [(0, 1, 0), (1, 2, 1), (1, 3, 2), (1, 4, 3), (1, 4, 4)]
    assert engine.runner.num_placeholders == 3 and not engine.has_work


@pytest.mark.parametrize(("limits", "count"), [({"context": 110}, 10), ({"pool_tokens": 128}, 29)])
def test_no_step_goes_past_the_context_or_the_cache(limits, count):
    engine, prompt = engine_ahead(budget=100, **limits), list(range(100))
    [reply] = engine.generate([EngineCoreRequest(prompt, SamplingParams(1000))])
    assert (reply.token_ids, reply.finish_reason) == (expected_reply(prompt, count, slots=False), "length")
    assert len(engine.runner.steps) == count


def test_a_stop_token_wastes_one_step_and_a_prefill_for_transfer_none():
    engine = engine_ahead()
    [reply] = engine.generate([EngineCoreRequest([5, 7], SamplingParams(9, stop_token_ids=frozenset({76})))])
    assert (reply.token_ids, len(engine.runner.steps)) == ([19, 76], 3)
    start(engine, [5, 7], 9, hold_for_transfer=True)
    [update] = outputs_until_idle(engine)
    assert (update.token_ids, update.held_for_transfer, len(engine.runner.steps)) == ([19], True, 4)


def test_blocks_and_state_checkpoints_are_cached_only_when_their_step_has_ended():
    ended, cached_early = [0], []

    def on_cache_change(kind, key, present):
        if present and (request.key_chain.keys.index(key) + 1) * BLOCK_TOKENS > ended[-1]:
            cached_early.append(key)

    def watched_start(step):
        wait, ((_, end),) = runner_start(step), engine.runner.steps[-1]
        return lambda: ended.append(end) or wait()

    engine = engine_ahead(num_slots=8, on_cache_change=on_cache_change)
    runner_start, engine.runner.start = engine.runner.start, watched_start
    request = start(engine, list(range(150)), 120)
    list(outputs_until_idle(engine))
    assert not cached_early and engine.runner.num_placeholders == 119
    for length in (64, 128, 256):  # A stride, the prompt's last boundary and the output's.
        slot = engine.kv_cache_manager.slots.use(request.key_chain.keys[length // BLOCK_TOKENS - 1])
        assert engine.runner.slots[slot] == state_after(request.tokens[:length].tolist())


@pytest.mark.parametrize("stage", ["start", "wait", "logits"])
def test_a_failure_spares_the_other_requests_of_the_next_step(stage):
    engine = engine_ahead()
    runner_start = engine.runner.start

    def failing_start(step):
        engine.runner.start = runner_start
        if stage == "start":
            raise ZeroDivisionError
        output = runner_start(step)()
        output.token_ids[0] = -1
        return lambda: output if stage == "logits" else 1 / 0

    doomed = start(engine, [1, 2], 20)
    engine.step()
    engine.runner.start = failing_start
    updates = engine.step().by_request()
    spared = start(engine, [3, 4], 20)
    updates += outputs_until_idle(engine)
    errors = [(update.request, type(update.error)) for update in updates if update.error]
    assert errors == [(doomed, FloatingPointError if stage == "logits" else ZeroDivisionError)]
    assert [update for update in updates if update.request is doomed][-1].error
    assert spared.tokens[2:].tolist() == expected_reply([3, 4], 20, slots=False)


def test_a_grammar_that_raises_ends_only_its_own_request():
    engine, broken = engine_ahead(), ToyMatcher()
    broken.compute_bitmask = lambda output, drafts: 1 / 0
    doomed, spared = (start(engine, [1, 2], 9, grammar_matcher=each) for each in (broken, ToyMatcher()))
    assert [update.request for update in outputs_until_idle(engine) if update.error] == [doomed]
    assert spared.tokens[2:].tolist() == expected_reply([1, 2], 9, slots=False, allows=allows)


def test_a_decode_steps_message_does_not_grow_with_the_context():
    def decode_message_sizes(length):
        engine, sizes = engine_ahead(budget=1 << 15, pool_tokens=1 << 17), []
        engine.runner.before_step = lambda step: step.chunks or sizes.append(len(encode({"step": step})))
        sampling = SamplingParams(70, repetition_penalty=1.2, logit_bias={1: 1.0})
        request = EngineCoreRequest([0] * length, sampling)
        engine.generate([replace(request, token_ids=[n] * length) for n in range(2)])
        return sizes

    sizes = decode_message_sizes(64)
    assert sizes == decode_message_sizes(1 << 14) and len(sizes) == 69 and max(sizes) < 200
