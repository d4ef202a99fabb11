"""Tests Qwen3.5's replies about images. M-RoPE positions are not sent, so each worker must derive them."""

import io
import os
import signal

import numpy as np
import pytest
from PIL import Image

import daybreak

pytestmark = pytest.mark.long

SAMPLING = {"max_tokens": 3000, "temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 0}
QUESTION = "What do these two pictures have in common, and how do they differ?"


def plain(*size):
    Image.new("RGB", size, "teal").save(file := io.BytesIO(), "PNG")
    return daybreak.Image(file.getvalue())


@pytest.fixture(scope="module")
def mesh(start_mesh, checkpoint):
    with start_mesh(checkpoint("qwen3_5_moe"), "--decode", 2, "--max-num-batched-tokens", 24) as mesh:
        yield mesh


@pytest.fixture
def client(mesh):
    with daybreak.Client(mesh.grpc_address) as client:
        yield client


def test_equal_pixels_and_tokens_in_another_grid_share_no_block(client):
    wide, again, tall = (
        client.chat(QUESTION, images=[plain(*size)], **SAMPLING | {"max_tokens": 4})
        for size in [(256, 64), (256, 64), (64, 256)]
    )
    assert wide.usage.prompt_tokens == tall.usage.prompt_tokens
    assert (again.usage.cached_tokens > 0, tall.usage.cached_tokens) == (True, 0)
    assert wide.choices[0].logprobs == again.choices[0].logprobs != tall.choices[0].logprobs


def test_too_long_an_image_is_refused(client):
    with pytest.raises(daybreak.InvalidRequestError, match=r"402 x 2 pixels.*Crop or pad"):
        client.chat(QUESTION, images=[plain(402, 2)])


def test_a_reply_outlives_its_decode_worker(mesh, client):
    images = [plain(320, 96), plain(96, 160)]
    expected, logprobs, victim = client.chat(QUESTION, images=images, **SAMPLING), [], None
    for delta in client.chat_stream(QUESTION, images=images, **SAMPLING):
        logprobs += delta.logprobs
        if victim is None and len(logprobs) > 5:
            [victim] = [worker for worker in mesh.services("decode") if worker["running"]]
            os.kill(victim["pid"], signal.SIGKILL)
    assert logprobs == expected.choices[0].logprobs
    mesh.wait_for("Trying request", seconds=10)


def test_a_second_turn_matches_transformers_with_a_prefix_hit_and_draft_tokens(start_mesh, checkpoint):
    import torch
    from transformers import AutoModelForImageTextToText
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    folder, sizes = checkpoint("qwen3_5"), [(320, 96), (70, 210), (320, 96)]
    chat = [{"role": "user", "content": [plain(*sizes[0]), QUESTION, plain(*sizes[1])]}]
    # A strong bias towards three tokens makes draft tokens right often, but not always.
    sampling = SAMPLING | {"max_tokens": 80, "logit_bias": dict.fromkeys(b"abc", 20)}
    flags = ("--quantization", "none", "--dtype", "float32", "--max-num-batched-tokens", 24)
    speculative = ("--speculative-config", '{"method": "ngram", "prompt_lookup_max": 2}')
    with start_mesh(folder, *flags, *speculative) as mesh, daybreak.Client(mesh.grpc_address) as client:
        first = client.chat(chat, **sampling)
        chat += [first.message, {"role": "user", "content": ["And this?", plain(*sizes[2])]}]
        prompt, second = client.tokenize(chat), client.chat(chat, **sampling)
        assert 0 < mesh.total("confirmed_tokens", "decode") < mesh.total("guessed_tokens", "decode")
    assert second.usage.cached_tokens > first.usage.prompt_tokens  # The hit includes decode's cached state.

    model, reply = AutoModelForImageTextToText.from_pretrained(folder), second.choices[0]
    images = [Image.new("RGB", size, "teal") for size in sizes]
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    ids = torch.tensor([[*prompt, *reply.token_ids]])
    with torch.inference_mode():
        logits = model(ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **inputs).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(80), reply.token_ids]
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], expected, rtol=0, atol=1e-4)
