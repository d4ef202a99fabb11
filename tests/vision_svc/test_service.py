import asyncio

import grpc
import pytest

import vision_svc.service
from daybreak.v1.sequence_pb2 import ImageSpan
from testkit.mesh.in_process import (
    PLACEHOLDER,
    Gate,
    encode_request,
    eventually,
    read,
    sequence,
    split,
    text,
)
from testkit.toy_runner import expected_reply
from tests.daybreak_engine.worker.conftest import every_layout


def prompt_with(token):
    """Return a prompt whose image has 40 of `token`.

    They straddle a prefill chunk and a block, with a separator token in the middle.
    """
    return text(50) + [token] * 20 + [3] + [token] * 20 + text(30, 1)


def ask(vision, red, count=4, **fields):
    span = ImageSpan(digest=encode_request(red).digest, offset=50, length=41, source=vision.address)
    return sequence(prompt_with(PLACEHOLDER), count, images=[span], **fields)


async def encode(vision, red, tenant="t"):
    call = vision.encode(encode_request(red, tenant))
    response = await call.read()
    call.cancel()
    return response.cached


@every_layout
async def test_each_image_gives_its_own_answer_and_is_fetched_only_to_be_computed(mesh, layout):
    vision, (prefill, decode) = await mesh.start("vision"), await mesh.pair(**layout)
    answers = {red: expected_reply(prompt_with(red), 4, slots=layout["num_slots"]) for red in (7, 9)}
    for red in answers:
        await encode(vision, red)
        assert (await split(prefill, decode, ask(vision, red))).tokens == answers[red]
    await vision.stop()
    reply = await split(prefill, decode, ask(vision, 7, 1000))
    assert (reply.tokens[:4], reply.cached_tokens) == (answers[7], 96)


@pytest.mark.parametrize("vision_lives", [True, False])
async def test_decode_needs_the_image_again_after_preemption(mesh, vision_lives):
    vision, (prefill, decode) = await mesh.start("vision"), await mesh.pair(pool_tokens=256)
    await encode(vision, 7)
    decode.runner.before_step = gate = Gate()
    patient = asyncio.create_task(split(prefill, decode, ask(vision, 7, 130, priority=1)))
    await gate.reached()
    if not vision_lives:
        await vision.stop()
    urgent = decode.decode(sequence(text(250, 2), 2))
    await decode.shows(waiting=1)
    await asyncio.sleep(0.05)  # Lets its prefix look-up finish.
    gate.open()
    await read(urgent)
    if vision_lives:
        assert (await patient).tokens == expected_reply(prompt_with(7), 130, slots=False)
    else:
        with pytest.raises(grpc.aio.AioRpcError, match="ABORTED"):
            await patient
    assert (await decode.status()).preemptions == 1


async def test_embeddings_that_are_gone_or_anothers_abort_the_attempt(mesh):
    vision, prefill = await mesh.start("vision"), await mesh.start("prefill")
    stranger = await mesh.start("prefill", fingerprint=b"other")
    await encode(vision, 7)
    for worker, message, cause in [
        (prefill, ask(vision, 9), "no longer has"),
        (prefill, ask(vision, 7, tenant="other"), "no longer has"),
        (stranger, ask(vision, 7), "fingerprints differ"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=cause) as caught:
            await read(worker.prefill(message))
        assert caught.value.code() == grpc.StatusCode.ABORTED


async def test_an_image_is_encoded_once_for_each_tenant(mesh):
    vision = await mesh.start("vision")
    assert sorted(await asyncio.gather(*(encode(vision, 7) for _ in range(3)))) == [False, True, True]
    assert (await encode(vision, 7), await encode(vision, 7, "other")) == (True, False)
    assert vision.runner.tiles == 2 * 4


async def test_encoding_stops_when_its_client_leaves(mesh):
    vision = await mesh.start("vision")
    vision.runner.before_tile = gate = Gate(at=1)
    call = vision.encode(encode_request(7))
    await gate.reached()
    call.cancel()
    await vision.idle()
    gate.open()
    assert not await encode(vision, 7)
    assert vision.runner.tiles == 2 + 4


async def test_the_budget_spares_what_is_held_until_its_lease_ends(mesh, monkeypatch):
    monkeypatch.setattr(vision_svc.service, "CACHE_BYTES", 2 * 40 * 8)
    vision = await mesh.start("vision")
    held = vision.encode(encode_request(1))
    await held.read()
    monkeypatch.setattr(vision_svc.service, "LEASE_SECONDS", 0.01)
    hits = [
        [response.cached async for response in vision.encode(encode_request(red))] for red in (2, 3, 1, 2)
    ]
    assert hits == [[False], [False], [True], [False]]
    held.cancel()


async def test_a_bad_image_or_a_failing_vision_encoder_harms_no_other(mesh):
    vision = await mesh.start("vision")
    junk, mislabelled = encode_request(7), encode_request(7)
    junk.image.data, mislabelled.image.data = b"junk", encode_request(9).image.data
    vision.runner.before_tile = lambda: 1 / 0
    for request, cause in [
        (junk, "(?s)INVALID_ARGUMENT.*not an image"),
        (mislabelled, "(?s)INVALID_ARGUMENT.*differently"),
        (encode_request(7), "(?s)INTERNAL.*ZeroDivisionError"),
    ]:
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await vision.encode(request).read()
    vision.runner.before_tile = lambda: None
    assert not await encode(vision, 7)


async def test_an_image_is_encoded_once_for_each_salt_in_the_cache_and_in_the_store(mesh):
    async def salted(vision, salt):
        request = encode_request(7)
        request.cache_salt = salt
        call = vision.encode(request)
        response = await call.read()
        call.cancel()
        return response.cached

    store, first = await mesh.store(), await mesh.start("vision")
    assert [await salted(first, salt) for salt in (b"a", b"a", b"b")] == [False, True, False]
    assert first.runner.tiles == 2 * 4
    await eventually(lambda: has_received(store, 2 * 40 * 8))
    second = await mesh.start("vision")
    await salted(second, b"a")
    assert second.runner.tiles == 0
    await salted(second, b"c"), await salted(second, b"")
    assert second.runner.tiles == 2 * 4
    with pytest.raises(grpc.aio.AioRpcError, match="no longer has"):
        await read((await mesh.start("prefill")).prefill(ask(first, 7)))


async def has_received(service, size):
    return (await service.status()).kv_bytes_received >= size


async def test_one_tenants_backlog_does_not_queue_ahead_of_anothers_image(mesh, monkeypatch):
    monkeypatch.setattr(vision_svc.service, "CONCURRENT_IMAGES", 1)
    vision = await mesh.start("vision")
    vision.runner.before_tile = gate = Gate()
    backlog = asyncio.gather(*(encode(vision, red) for red in range(1, 6)))
    await vision.shows(running=1, waiting=4)
    other = asyncio.create_task(encode(vision, 99, "other"))
    await vision.shows(waiting=5)
    gate.open()
    await asyncio.gather(backlog, other)
    assert list(dict.fromkeys(red for tiles in vision.runner.passes for red in tiles)).index(99) == 1


async def test_an_image_keeps_its_turn_until_its_decoding_has_stopped(mesh, monkeypatch):
    monkeypatch.setattr(vision_svc.service, "CONCURRENT_IMAGES", 1)
    vision, gate, pixels = await mesh.start("vision"), Gate(), []
    digest, vision.runner.pixels = vision.runner.digest, lambda *_: pixels.append(1)
    vision.runner.digest = lambda *arguments: gate() or digest(*arguments)
    for red in range(3):
        call = vision.encode(encode_request(red))
        await gate.reached()
        await asyncio.sleep(0.05)
        call.cancel()
    await asyncio.sleep(0.05)
    gate.open()
    await vision.idle()
    assert (gate.calls, pixels) == (1, [])
