"""Compares the prefill and decode services on real model code with the same engine called directly."""

import numpy as np
import pytest

from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_engine.engine import EngineCore
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.worker.serving import load_model
from kvstore.frame import FrameKind
from testkit.engine import families_and_schemes
from testkit.mesh.in_process import read, sequence, split, text
from testkit.toy_kv import lose_writes

PROMPT = text(150)
SAMPLING = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "seed": 5, "logprobs": 0}


def settings_for(folder, redis_url, scheme=None):
    return Settings(
        model=str(folder),
        redis=redis_url,
        cache_dir=folder.parent / "cache",
        quantization=scheme,
        threads=1,
        max_model_len=512,
        max_num_batched_tokens=64,
    )


def direct_reply(settings):
    engine = EngineCore(load_model(settings)[1], max_model_len=512, max_num_seqs=1, max_num_batched_tokens=50)
    [reply] = engine.generate([EngineCoreRequest(PROMPT, SamplingParams(20, **SAMPLING))])
    return reply.token_ids, [float(np.float32(entry.logprob)) for entry in reply.logprobs]


@pytest.mark.parametrize(("family", "scheme"), list(families_and_schemes()))
async def test_kv_transfer_and_fetch_keep_every_bit(mesh, redis_url, checkpoint, family, scheme):
    settings = settings_for(checkpoint(family), redis_url, scheme)
    expected = direct_reply(settings)
    prefill, decode, late = [await mesh.launch(role, settings) for role in ("prefill", "decode", "decode")]
    reply = await split(prefill, decode, sequence(PROMPT, 20, **SAMPLING))
    assert (reply.tokens, reply.logprobs) == expected
    assert (await decode.status()).prefilled_tokens == 0
    is_recurrent = bool(open_model(settings).architecture.state.slots)
    await mesh.published(prefill, PROMPT, FrameKind.STATE_CHECKPOINT if is_recurrent else FrameKind.BLOCK)
    reply = await read(late.decode(sequence(PROMPT, 20, **SAMPLING)))
    assert (reply.tokens, reply.logprobs, reply.cached_tokens) == (*expected, 128)


@pytest.mark.parametrize("family", ["kimi_k31", "kimi_linear", "glm5_next"])
async def test_dropping_the_recurrent_state_from_the_kv_transfer_is_noticed(
    mesh, redis_url, checkpoint, family
):
    def forgetful(settings):
        model, runner = load_model(settings)
        lose_writes(runner.kv, FrameKind.STATE_CHECKPOINT)
        return model, runner

    settings = settings_for(checkpoint(family), redis_url)
    prefill, decode = await mesh.launch("prefill", settings), await mesh.launch("decode", settings, forgetful)
    reply, (expected, _) = (
        await split(prefill, decode, sequence(PROMPT, 20, **SAMPLING)),
        direct_reply(settings),
    )
    assert reply.tokens[0] == expected[0]
    assert reply.tokens[1:] != expected[1:]
