"""Compares the per-expert token counts with the choices of transformers' routers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.scheduler.request import EngineCoreRequest
from testkit.engine import make_engine, random_tokens


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"backend": "reference"}])
def test_prompts_and_replayed_steps_are_counted(checkpoint, caplog, options):
    folder = checkpoint("granitemoe")
    engine = make_engine(folder, 16, quantization="none", dtype="float32", **options)
    prompts = [list(random_tokens(length, length)) for length in (40, 7, 21)]
    # The batch shrinks, so graphs of several shapes are captured and replayed.
    replies = engine.generate(EngineCoreRequest(prompt, SamplingParams(len(prompt))) for prompt in prompts)
    usage = engine.runner.usage()

    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = np.zeros_like(usage.expert_tokens)
    for prompt, reply in zip(prompts, replies, strict=True):
        inputs = []
        hooks = [
            layer.block_sparse_moe.register_forward_pre_hook(
                lambda _, given, seen=inputs: seen.append(given[0][0])
            )
            for layer in oracle.model.layers
        ]
        oracle(torch.tensor([prompt + reply.token_ids[:-1]]))
        inputs[-1] = inputs[-1][len(prompt) - 1 :]  # The last MLP runs only on the rows that are sampled.
        for counts, layer, rows, hook in zip(expected, oracle.model.layers, inputs, hooks, strict=True):
            (router,) = layer.block_sparse_moe.router.parameters()
            np.add.at(counts, (rows @ router.T).topk(oracle.config.num_experts_per_tok).indices.numpy(), 1)
            hook.remove()
    np.testing.assert_array_equal(usage.expert_tokens, expected)
    assert expected.any() and "eagerly" not in caplog.text
