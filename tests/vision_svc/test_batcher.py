"""Tests batching the tiles of several requests in one forward pass of the vision encoder."""

import asyncio

import numpy as np
import pytest

from daybreak_engine.worker.model_thread import ModelThread
from testkit.engine import make_encoder
from testkit.mesh.in_process import Gate, ToyVisionModel, encode_request
from vision_svc import batcher

SHAPES = {
    "idefics3": [(64, 64)] * 3,
    "glm5_next": [(56, 84), (28, 28), (140, 56)],
    "kimi_k31": [(56, 84), (28, 28), (140, 56)],
    "qwen3_5_moe": [(64, 96), (32, 32), (160, 64)],
}


def tiles(red, count=1, width=10):
    return np.full((count, 1, 1, width), red, np.float32)


@pytest.fixture
async def toy(monkeypatch):
    """Yield a batcher with room for four tiles, and its toy encoder."""
    monkeypatch.setattr(batcher, "CPU_BATCH_PIXELS", 40)
    async with ModelThread("vision") as thread:
        model = ToyVisionModel()
        yield batcher.Batcher(thread, model), model


@pytest.mark.parametrize("scheme", ["w8a8", "none"])
@pytest.mark.parametrize("family", SHAPES)
def test_an_embedding_has_the_same_bits_in_any_batch(checkpoint, family, scheme):
    encoder, random = make_encoder(checkpoint(family), quantization=scheme), np.random.default_rng(0)
    inputs = [random.uniform(-1, 1, (3, *shape)).astype(np.float32) for shape in SHAPES[family]]

    def encoded(*numbers):
        *_, results = encoder.encode([inputs[number] for number in numbers])
        return [rows.tobytes() for rows in results]

    a, b, c = (encoded(number)[0] for number in range(3))
    assert len({a, b, c}) == 3
    assert (encoded(0, 1, 2), encoded(2, 2, 1, 0)) == ([a, b, c], [c, c, b, a])


async def test_requests_that_wait_share_the_next_pass(mesh):
    vision = await mesh.start("vision")
    vision.runner.before_tile = gate = Gate()
    calls = [vision.encode(encode_request(1))]
    await gate.reached()
    calls += [vision.encode(encode_request(red)) for red in (2, 3)]
    await vision.shows(running=3)
    await asyncio.sleep(0.3)  # Lets their images be decoded.
    gate.open()
    for call in calls:
        await call.read()
        call.cancel()
    assert [sorted(reds) for reds in vision.runner.passes] == [[1] * 4, [2] * 4 + [3] * 4]


async def test_images_take_turns_and_each_gets_its_own_rows(toy):
    tile_batcher, model = toy
    images = [tiles(1, 6), tiles(2), tiles(3, 2)]
    results = await asyncio.gather(*map(tile_batcher.encode, images))
    assert results == [[tile.tobytes() for tile in image] for image in images]
    assert model.passes == [[1, 2, 3, 1], [3, 1, 1, 1], [1]]


async def test_a_huge_tile_holds_up_no_other(toy):
    tile_batcher, model = toy
    encode = model.encode
    model.encode = lambda inputs: iter(lambda: None, 1) if inputs[0].size > 40 else encode(inputs)
    endless = asyncio.create_task(tile_batcher.encode(tiles(1, width=41)))
    await asyncio.sleep(0.01)
    assert await tile_batcher.encode(tiles(2)) == [tiles(2).tobytes()]
    assert endless.cancel()


async def test_a_tile_that_breaks_the_vision_encoder_or_is_given_up_harms_none_in_its_pass(toy):
    tile_batcher, model = toy
    model.before_tile = lambda: 1 / all(model.passes[-1])
    broken, given_up, good = (asyncio.create_task(tile_batcher.encode(tiles(red))) for red in range(3))
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_soon(given_up.cancel)
    assert await good == [tiles(2).tobytes()]
    assert model.passes[0] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        await broken
