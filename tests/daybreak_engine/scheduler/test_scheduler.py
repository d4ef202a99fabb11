import random

import numpy as np
import pytest

from daybreak_core.errors import RequestError
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.engine import EngineCore, RequestOutput
from daybreak_engine.scheduler.kv_transfers import KVLoad
from daybreak_engine.scheduler.request import EngineCoreRequest, ImageInput, RequestStatus
from daybreak_engine.scheduler.scheduler import AGING_STEPS
from kvstore.keys import ImageSpan
from testkit.toy_runner import VOCAB, ToyRunner, expected_prompt_logprobs, expected_reply

every_layout = pytest.mark.parametrize(("page_tokens", "num_slots"), [(32, 0), (128, 0), (32, 8), (128, 8)])


def make_engine(*, seqs=8, budget=64, context=1 << 21, stride=8192, **runner):
    return EngineCore(
        ToyRunner(**runner),
        max_model_len=context,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        state_checkpoint_stride=stride,
    )


def text(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def ask(prompt, count=4, seed=0, **fields):
    return EngineCoreRequest(prompt, SamplingParams(max_tokens=count, seed=seed), **fields)


def start(engine, request):
    sequence = engine.prepare(request)
    engine.add(sequence)
    return sequence


def test_a_long_prompts_strides_leave_other_state_checkpoints_alone():
    engine = make_engine(num_slots=8, stride=128)
    for prompt in (text(100), text(3000, 1)):
        engine.generate([ask(prompt)])
    assert engine.generate([ask(text(100))])[0].cached_tokens == 96


def test_the_toy_arithmetic_by_hand():
    # 1*5 + 2*7 = 19, then 19 + 3*19 = 76. With a slot, 19 + (3*5 + 7) = 41.
    assert make_engine().generate([ask([5, 7], 2)])[0].token_ids == [19, 76]
    assert make_engine(num_slots=2).generate([ask([5, 7], 1)])[0].token_ids == [41]


@every_layout
@pytest.mark.parametrize(("length", "cached"), [(32, 0), (33, 32), (128, 96), (200, 192)])
def test_a_repeated_prompt_hits_all_but_its_last_token(page_tokens, num_slots, length, cached):
    engine = make_engine(page_tokens=page_tokens, num_slots=num_slots)
    cold, warm = (engine.generate([ask(text(length))])[0] for _ in range(2))
    assert cold.token_ids == warm.token_ids == expected_reply(text(length), 4, slots=num_slots)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, cached)
    assert engine.generate([ask(text(length), tenant="other")])[0].cached_tokens == 0


@every_layout
def test_the_next_turn_hits_the_reply(page_tokens, num_slots):
    engine = make_engine(page_tokens=page_tokens, num_slots=num_slots)
    turn = text(50) + engine.generate([ask(text(50), 400)])[0].token_ids + text(20, 1)
    [reply] = engine.generate([ask(turn)])
    assert (reply.cached_tokens, reply.token_ids) == (448, expected_reply(turn, 4, slots=num_slots))


def test_a_recurrent_hit_ends_at_a_state_checkpoint_and_leaves_one_at_the_branch():
    engine = make_engine(num_slots=16, stride=128)
    prompts = [text(230) + text(100, seed) for seed in (1, 2, 3)]
    replies = [engine.generate([ask(prompt)])[0] for prompt in prompts]
    assert [reply.cached_tokens for reply in replies] == [0, 128, 224]
    assert [reply.token_ids for reply in replies] == [expected_reply(p, 4, slots=True) for p in prompts]


@every_layout
def test_choices_compute_their_shared_blocks_once(page_tokens, num_slots):
    engine = make_engine(page_tokens=page_tokens, num_slots=num_slots)
    replies = engine.generate([ask(text(300), seed=seed) for seed in range(3)])
    for seed, reply in enumerate(replies):
        assert reply.token_ids == expected_reply(text(300), 4, slots=num_slots, seed=seed)
    assert engine.prefilled_tokens == 300 + 12 + 12


def test_the_same_text_with_another_image_is_another_prompt():
    engine, prompt = make_engine(), text(100)
    for value, cached in [(1, 0), (2, 32), (1, 96)]:
        rows = np.full((30, 1), value, np.float32)
        image = ImageInput(ImageSpan(bytes([value]) * 32, 40, 30), np.arange(40, 70), rows)
        [reply] = engine.generate([ask(prompt, images=[image])])
        assert reply.token_ids == expected_reply(prompt[:40] + [value] * 30 + prompt[70:], 4, slots=False)
        assert reply.cached_tokens == cached


def test_long_prompts_do_not_starve_a_short_one():
    engine = make_engine(pool_tokens=8192)
    start(engine, ask(text(3000, 1)))
    start(engine, ask(text(3000, 2)))
    start(engine, ask(text(3000, 3)))  # Has to wait for room.
    engine.step()
    short = start(engine, ask(text(40, 2), 2))  # Shares a block with the second.
    for _ in range(3):
        engine.step()
    assert short.status is RequestStatus.FINISHED


def test_short_prompts_do_not_starve_a_long_one():
    engine = make_engine(pool_tokens=1024)
    start(engine, ask(text(100), 3))
    long = start(engine, ask(text(1000, 1), 1))
    for seed in range(60):
        start(engine, ask(text(30, seed + 2), 3))
        engine.step()
    assert long.status is RequestStatus.FINISHED


def test_an_urgent_request_preempts():
    engine = make_engine(seqs=1)
    patient = start(engine, ask(text(40), 50, priority=1))
    engine.step()
    urgent = start(engine, ask(text(40, 1), 50))
    engine.step()
    assert (patient.status, urgent.status, engine.scheduler.preemptions) == (
        RequestStatus.WAITING,
        RequestStatus.RUNNING,
        1,
    )


def test_limits():
    engine = make_engine(pool_tokens=128)
    with pytest.raises(RequestError, match=r"129 tokens.* only 128.*--kv-cache-memory-bytes"):
        engine.prepare(ask(text(129)))
    [reply] = engine.generate([ask(text(100), 1000)])
    assert (reply.token_ids, reply.finish_reason) == (expected_reply(text(100), 29, slots=False), "length")
    [reply] = make_engine(context=110).generate([ask(text(100), 1000)])
    assert (len(reply.token_ids), reply.finish_reason) == (10, "length")


def test_a_stop_token_ends_the_reply():
    [reply] = make_engine().generate(
        [EngineCoreRequest([5, 7], SamplingParams(9, stop_token_ids=frozenset({76})))]
    )
    assert (reply.token_ids, reply.finish_reason) == ([19, 76], "stop")


def test_prompt_logprobs_skip_the_cache_and_need_no_reply():
    engine = make_engine()
    engine.generate([ask(text(150))])
    [reply] = engine.generate([EngineCoreRequest(text(150), SamplingParams(0, prompt_logprobs=0))])
    assert [entry.logprob for entry in reply.prompt_logprobs] == expected_prompt_logprobs(text(150))
    assert (reply.token_ids, reply.finish_reason, reply.cached_tokens) == ([], "length", 0)


def test_used_pages_are_preferred_to_untouched_ones():
    engine = make_engine()
    for seed in range(20):
        engine.generate([ask(text(10, seed))])
    assert (engine.runner.pool[1:] == engine.runner.pool[-1, 0, 0]).all()


@pytest.mark.parametrize("slots", [0, 2])
def test_an_aborted_load_commits_nothing_and_keeps_its_memory_until_its_writes_end(slots):
    engine = make_engine(pool_tokens=64, num_slots=slots)
    load = KVLoad(engine.prepare(ask(text(64))))
    engine.transfers.begin(load)
    engine.step()
    engine.abort(load.request)
    engine.transfers.commit_blocks(load.request, 2)
    engine.transfers.commit_state_checkpoint(load, load.request.key_chain.keys[1])
    assert not engine.kv_cache_manager.names()
    assert engine.kv_cache_manager.slots.available == slots // 2

    engine.add(waiting := engine.prepare(ask(text(40, 1))))
    engine.step()
    assert (waiting.status, engine.has_work) == (RequestStatus.WAITING, False)
    engine.transfers.unpin(load)
    while engine.has_work:
        engine.step()
    assert waiting.tokens[40:].tolist() == expected_reply(text(40, 1), waiting.num_output_tokens, slots=slots)
    assert waiting.status is RequestStatus.FINISHED


def test_a_block_that_is_evicted_and_computed_again_in_its_page_has_another_stamp():
    engine = make_engine(pool_tokens=64)
    pages, key = engine.kv_cache_manager.pages, engine.prepare(ask(text(40))).key_chain.keys[0]
    seen = []
    for _ in range(4):
        engine.generate([ask(text(40))])
        seen.append(pages.locate(key))
        page, block, _ = seen[-1]
        assert engine.runner.kv.read_block(page, block, 32) == (np.arange(1, 33) * text(40)[:32]).tobytes()
        engine.generate([ask(text(60, 1))])
        assert pages.locate(key) is None
    assert len(set(seen)) == 4


def test_a_million_tokens():
    prompt = np.array(text((1 << 20) - 2), np.int32)
    engine = make_engine(pool_tokens=1 << 20, budget=512)
    cold, warm = (engine.generate([ask(prompt, 2)])[0] for _ in range(2))
    assert cold.token_ids == warm.token_ids == expected_reply(prompt, 2, slots=False)
    assert warm.cached_tokens == (1 << 20) - 32


@pytest.mark.parametrize("seed", range(120))
def test_any_mix_gives_the_undisturbed_tokens_and_leaks_nothing(seed):
    rng = random.Random(seed)
    slots, seqs, budget = rng.choice([0, 0, 2, 3, 12]), rng.choice([1, 3, 8]), rng.choice([3, 17, 64, 1000])
    engine = make_engine(
        page_tokens=rng.choice([32, 128]),
        pool_tokens=rng.choice([384, 512, 2048]),
        num_slots=slots,
        seqs=seqs,
        budget=budget,
        stride=rng.choice([64, 8192]),
    )
    history = [text(200, stem) for stem in range(2)]
    live, arrivals = {}, 14
    while arrivals or live:
        if arrivals and (not live or rng.random() < 0.15):
            arrivals -= 1
            prompt = rng.choice(history)[: rng.randint(1, 260)] + text(rng.choice([0, 1, 30]), arrivals)
            score = rng.choice([None, None, 0])
            sampling = SamplingParams(rng.randint(0, 90), seed=rng.randrange(2), prompt_logprobs=score)
            live[start(engine, EngineCoreRequest(prompt, sampling, priority=rng.randrange(3)))] = (
                prompt,
                RequestOutput(),
            )
        assert engine.has_work
        for update in engine.step().by_request():
            prompt, reply = live[update.request]
            assert update.offset == len(reply.token_ids)
            reply.extend(update)
            if update.finish_reason:
                del live[update.request]
                asked = update.request.sampling
                assert reply.token_ids == expected_reply(
                    prompt, asked.max_tokens, slots=slots, seed=asked.seed
                )
                scores = [] if asked.prompt_logprobs is None else expected_prompt_logprobs(prompt)
                assert [entry.logprob for entry in reply.prompt_logprobs] == scores
                history.append(prompt + reply.token_ids)
        if live and rng.random() < 0.01:
            engine.abort(victim := rng.choice(list(live)))
            del live[victim]
    assert all(len(s) <= seqs and sum(b - a for a, b in s) <= budget for s in engine.runner.steps)
    assert (engine.kv_cache_manager.blocks_held, engine.kv_cache_manager.slots.available) == (0, slots)


@pytest.mark.parametrize("seqs", [1, 8], ids=["for a running slot", "for tokens"])
def test_urgent_prompts_starve_nobody(seqs):
    engine = make_engine(seqs=seqs, budget=16)
    patient = start(engine, ask(text(100), 1, priority=5))
    for step in range(3 * AGING_STEPS):
        if len(engine.scheduler.waiting) < 3:
            start(engine, ask(text(30, step + 1), 1))
        engine.step()
        assert step >= AGING_STEPS - 1 or not patient.num_computed_tokens
    assert patient.status is RequestStatus.FINISHED


def test_tenants_that_wait_for_one_worker_are_admitted_by_their_weights():
    engine = make_engine(seqs=6)
    for seed, (tenant, share) in enumerate([("flood", 1)] * 20 + [("other", 2)] * 5):
        start(engine, ask(text(10, seed), 50, tenant=tenant, tenant_weight=share))
    engine.step()
    assert [sequence.tenant for sequence in engine.scheduler.running] == ["flood"] * 2 + ["other"] * 4


@pytest.mark.parametrize("is_transferred", [False, True])
def test_the_plain_columns_begin_after_the_first_new_token_whoever_sampled_it(is_transferred):
    engine, prompt = make_engine(), text(5)
    request, reply = engine.prepare(EngineCoreRequest(prompt, SamplingParams(4))), []
    expected = expected_reply(prompt, 4, slots=False)
    if is_transferred:
        engine.transfers.begin(load := KVLoad(request))
        engine.step()
        engine.runner.pool[load.pages[0], :5, 0] = np.arange(1, 6) * prompt
        engine.transfers.finish(request, expected[0])
        engine.transfers.unpin(load)
    else:
        engine.add(request)
    while engine.has_work:
        reply += engine.step().token_ids
    assert reply == expected[1:3]
