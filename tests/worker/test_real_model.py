"""The services with their own loader, against the same engine called directly."""

import numpy as np
import pytest

from engine.engine import Engine
from engine.sequence import Request
from engine.step import SamplingParams
from mesh.settings import Settings
from tests.checkpoints import write_checkpoint
from tests.worker.conftest import read, sequence, split, text
from worker.worker import load_model


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
async def test_hand_over_and_fetch_keep_every_bit(mesh, redis_url, tmp_path, family):
    write_checkpoint(family, tmp_path / "model")
    settings = Settings(
        model=str(tmp_path / "model"),
        redis=redis_url,
        cache_dir=tmp_path / "cache",
        device="cpu",
        threads=1,
        max_num_batched_tokens=64,
    )
    model, runner = load_model(settings)
    engine = Engine(runner, max_model_len=model.max_model_len, max_num_seqs=1, max_num_batched_tokens=50)
    prompt, sampling = (
        text(150),
        {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "seed": 5, "logprobs": 0},
    )
    [direct] = engine.generate([Request(prompt, SamplingParams(40, **sampling))])
    expected = direct.token_ids, [float(np.float32(entry.logprob)) for entry in direct.logprobs]

    prefill, decode, late = [await mesh.launch(role, settings) for role in ("prefill", "decode", "decode")]
    reply = await split(prefill, decode, sequence(prompt, 40, **sampling))
    assert (reply.tokens, reply.logprobs) == expected
    assert (await decode.status()).prefilled_tokens == 0
    await mesh.published(prefill, prompt)
    reply = await read(late.decode(sequence(prompt, 40, **sampling)))
    assert (reply.tokens, reply.logprobs, reply.cached_tokens) == (*expected, 128)
