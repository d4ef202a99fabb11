"""Tests prompts and constraints that a worker holds once for several requests."""

import asyncio
import time

import grpc
import pytest

from daybreak.v1.sequence_pb2 import Sampling, Sequence
from daybreak.v1.shared_inputs_pb2 import HoldRequest
from daybreak.v1.shared_inputs_pb2_grpc import SharedInputsStub
from testkit.mesh.in_process import eventually, read, sequence, split, text
from testkit.toy_runner import expected_reply
from tests.daybreak_engine.worker.conftest import every_layout

PROMPT = text(3000)


async def hold(worker, name="prompt", **shared):
    shared = shared or {"prompt": Sequence(tenant="t", cache_salt=b"salt", token_ids=PROMPT)}
    call = SharedInputsStub(worker.channel).Hold(HoldRequest(id=name, **shared))
    await call.read()
    return call


def naming(count):
    """Return a message that names the shared prompt instead of carrying its tokens."""
    message = sequence(PROMPT, count)
    message.ClearField("token_ids")
    message.shared_prompt, message.cache_salt = "prompt", b"salt"
    return message


@every_layout
async def test_a_shared_prompt_has_the_tokens_and_keys_of_one_that_is_sent_whole(mesh, layout):
    prefill, decode = await mesh.pair(budget=4096, **layout)
    holds = [await hold(worker) for worker in (prefill, decode)]
    expected = expected_reply(PROMPT, 40, slots=layout["num_slots"])
    assert (await split(prefill, decode, naming(40))).tokens == expected
    for salt, is_hit in [(b"salt", True), (b"", False)]:
        whole = sequence(PROMPT, 40)
        whole.cache_salt = salt
        reply = await split(prefill, decode, whole)
        assert (reply.tokens, reply.cached_tokens > 0) == (expected, is_hit)
    for call in holds:
        call.cancel()


async def test_a_reply_with_a_shared_prompt_moves_in_a_drain(mesh):
    old, target = [await mesh.start("decode", budget=4096) for _ in range(2)]
    old.runner.before_step = lambda _: time.sleep(0.01)
    holds, message = [await hold(worker) for worker in (old, target)], naming(300)
    call = old.decode(message)
    tokens = list((await call.read()).update.token_ids)
    await old.drain()
    while not (update := (await call.read()).update).held_for_transfer:
        tokens += update.token_ids
    assert (await target.status()).kv_bytes_received >= 8 * 2976
    message.token_ids.extend(tokens)
    tokens += [token async for response in target.decode(message, old) for token in response.update.token_ids]
    assert (tokens, (await target.status()).prefilled_tokens) == (expected_reply(PROMPT, 300, slots=False), 0)
    await asyncio.wait_for(old.task, 5)
    holds[1].cancel()


async def test_an_input_is_checked_and_lasts_as_long_as_its_call(mesh):
    async def is_gone():
        try:
            await read(decode.decode(naming(1)))
        except grpc.aio.AioRpcError as error:
            return error.code() == grpc.StatusCode.ABORTED

    decode = await mesh.start("decode", budget=4096)
    with pytest.raises(grpc.aio.AioRpcError, match="Token ids must be"):
        await hold(decode, constraints=Sampling(logit_bias={10**6: 1}))
    call = await hold(decode)
    assert not await is_gone()
    call.cancel()
    await eventually(is_gone)
