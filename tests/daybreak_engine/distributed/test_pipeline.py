"""Tests the engine with several steps in flight, as in pipeline parallelism, on the toy runner."""

import random

import numpy as np
import pytest

from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Speculation
from daybreak_engine.engine import EngineCore, RequestOutput
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.toy_runner import VOCAB, ToyRunner, expected_reply


def pipeline(depth, speculation=None, **options):
    runner = ToyRunner(**options)
    runner.depth = depth
    return EngineCore(
        runner, max_model_len=999, max_num_seqs=8, max_num_batched_tokens=64, speculation=speculation
    )


def test_replies_are_shared_among_as_many_steps_as_there_are_stages():
    engine = pipeline(3)
    for number in range(6):
        engine.add(engine.prepare(EngineCoreRequest([number], SamplingParams(50))))
    assert [len(engine.step()) for _ in range(6)] == [0, 0, 2, 2, 2, 2]
    assert [len(step) for step in engine.runner.steps] == [2] * 6


@pytest.mark.parametrize(("length", "chunks"), [(50, [50]), (200, [67, 67, 66])])
def test_a_prompts_chunks_follow_each_other_down_the_pipeline(length, chunks):
    runner = ToyRunner()
    runner.depth = 3
    engine = EngineCore(runner, max_model_len=999, max_num_seqs=8, max_num_batched_tokens=512)
    engine.add(request := engine.prepare(EngineCoreRequest([7] * length, SamplingParams(1))))
    while not request.num_computed_tokens and engine.has_work:
        engine.step()
    assert [end - start for ((start, end),) in runner.steps] == chunks  # All began before the first ended.


@pytest.mark.parametrize("seed", range(20))
def test_preemptions_and_cancels_in_flight_change_no_other_reply(seed):
    draw = random.Random(seed)
    slots = draw.choice([0, 6])
    engine = pipeline(draw.choice([2, 4]), num_slots=slots, pool_tokens=320)
    prompts = [[1] * 40 + draw.choices(range(VOCAB), k=draw.randrange(1, 60)) for _ in range(12)]
    requests = [
        EngineCoreRequest(prompt, SamplingParams(70), priority=draw.randrange(3)) for prompt in prompts
    ]
    replies = {engine.prepare(each): RequestOutput() for each in requests}
    coming, cancelled = list(replies), set()
    while coming or engine.has_work:
        if coming and draw.random() < 0.1:
            engine.add(coming.pop())
        if len(cancelled) < 4 and engine.scheduler.running and draw.random() < 0.02:
            cancelled.add(victim := draw.choice(engine.scheduler.running))
            engine.abort(victim)
        for update in engine.step().by_request():
            replies[update.request].extend(update)
    for prompt, (sequence, reply) in zip(prompts, replies.items(), strict=True):
        length = len(reply.token_ids) if sequence in cancelled else 70
        assert reply.token_ids == expected_reply(prompt, 70, slots=slots)[:length]
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("right", [True, False])
def test_a_drain_that_finds_drafts_in_flight_transfers_one_token(right, monkeypatch):
    whole = [1, 2, *expected_reply([1, 2], 50, slots=6)]
    monkeypatch.setattr(
        "daybreak_engine.scheduler.step_builder.propose_drafts",
        lambda tokens, _, __, most: np.array(whole[len(tokens) :][:most]) * right,
    )
    engine = pipeline(2, Speculation(4, 1, 3), num_slots=6)
    engine.add(sequence := engine.prepare(EngineCoreRequest([1, 2], SamplingParams(40))))
    while sequence.next_position <= sequence.num_tokens:
        engine.step()
    sequence.hold_for_transfer = True
    (last,) = (update for _ in range(9) for update in engine.step().by_request() if update.held_for_transfer)
    assert (len(last.token_ids), sequence.num_computed_tokens) == (1, sequence.num_tokens - 1)
    assert sequence.tokens.tolist() == whole[: sequence.num_tokens]
