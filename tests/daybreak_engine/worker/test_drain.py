import asyncio
import time

import grpc
import pytest

from testkit.mesh.in_process import read, sequence, text
from testkit.toy_runner import expected_reply
from tests.daybreak_engine.worker.conftest import every_layout


@every_layout
async def test_a_reply_stops_only_for_the_state_that_it_gained_last(mesh, layout):
    old, target = [await mesh.start("decode", seqs=1, budget=4096, **layout) for _ in range(2)]
    old.runner.before_step = lambda _: time.sleep(0.01)
    message, tokens = sequence(text(3000), 300), []
    call = old.decode(message)
    tokens += (await call.read()).update.token_ids
    queued = old.decode(sequence(text(10)))
    await old.shows(waiting=1)
    await old.drain()
    with pytest.raises(grpc.aio.AioRpcError, match="the worker is draining"):
        await read(queued)
    while not (update := (await call.read()).update).held_for_transfer:
        tokens += update.token_ids
    prefetched = (await target.status()).kv_bytes_received
    assert (update.migration_target, prefetched >= 8 * 2976) == (target.id, True)

    message.token_ids.extend(tokens)
    tokens += [token async for response in target.decode(message, old) for token in response.update.token_ids]
    assert tokens == expected_reply(text(3000), 300, slots=layout["num_slots"])
    status = await target.status()
    assert (status.prefilled_tokens, status.kv_bytes_received - prefetched < 8 * 128) == (0, True)
    await asyncio.wait_for(old.task, 5)


async def test_with_no_migration_target_a_reply_finishes_where_it_is(mesh):
    only = await mesh.start("decode")
    only.runner.before_step = lambda _: time.sleep(0.01)
    reply = asyncio.create_task(read(only.decode(sequence(text(50), 80))))
    await only.shows(running=1)
    await only.drain()
    assert (await reply).tokens == expected_reply(text(50), 80, slots=False)
    await asyncio.wait_for(only.task, 5)
