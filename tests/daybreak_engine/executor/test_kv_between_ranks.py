"""Tests that KV moves between rank processes, and not through their workers, which run in this process."""

import asyncio
import contextlib
import socket
import struct
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import grpc
import psutil
import pytest

from daybreak_engine.kv_agent.group import AgentGroup
from daybreak_engine.scheduler.step import RunnerLost
from kvstore.frame import FrameKind
from kvstore.shards import ShardMap
from testkit.engine import random_tokens
from testkit.mesh.in_process import eventually, hold_prefill, open_mesh, read, sequence, split
from testkit.mesh.processes import Server
from testkit.parallel import settings_for
from tests.daybreak_engine.executor.test_processes import ranks_under

pytestmark = [pytest.mark.long, pytest.mark.skipif(not psutil.LINUX, reason="Reads Linux's TCP_INFO.")]


greedy = partial(sequence, top_p=1, repetition_penalty=1)


def bytes_through_this_process():
    """Return the bytes that the kernel has counted on this process's open TCP connections, both ways."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(connection.fd, connection.family, connection.type) as own,
        ):
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked and tcpi_bytes_received.
    return total


async def test_no_kv_passes_through_the_workers_of_four_ranks(checkpoint, redis_url, monkeypatch):
    """The model has latents, which tensor ranks share, and recurrent state, which they divide."""
    groups, serve = [], AgentGroup.serve
    monkeypatch.setattr(AgentGroup, "serve", lambda group, *rest: groups.append(group) or serve(group, *rest))
    folder = checkpoint("kimi_k31", real_heads=True)

    def settings(kinds):
        return settings_for(folder, kinds, redis=redis_url, max_num_batched_tokens=512, max_num_seqs=2)

    async def run(work):
        """Return a request's reply, the KV bytes that decode got, and this process's traffic for each."""
        traffic, received = bytes_through_this_process(), (await decode.status()).kv_bytes_received
        reply = await work
        for worker in (prefill, decode):
            await worker.shows(running=0, kv_saves_pending=0)
        received = (await decode.status()).kv_bytes_received - received
        return reply, received, (bytes_through_this_process() - traffic) / received

    async with open_mesh(redis_url) as mesh:
        with Server("--role", "kvstore", "--redis", redis_url, echo=False) as store:
            store.wait_for("is ready")
            prefill = await mesh.launch("prefill", settings("tp2 pp2"))
            decode = await mesh.launch("decode", settings("tp4 cp2"))
            [member] = mesh.node.members.ready("decode")
            prompts = [random_tokens(900, seed=seed) for seed in range(4)]

            # A transfer, after which both workers offload to the store. Each byte arrives once.
            reply, received, share = await run(split(prefill, decode, greedy(prompts[0], 8)))
            assert received == 900 * member.block_bytes // 32 + member.state_checkpoint_bytes
            assert share < 0.1 and (await decode.status()).prefilled_tokens == 0
            assert reply.tokens == (await read(decode.decode(greedy(prompts[0], 8, tenant="alone")))).tokens

            # A prefix from the other worker's ranks, and one from the store.
            [node] = mesh.node.members.ready("kvstore")
            for prompt, source, other in ((prompts[1], prefill, node), (prompts[2], node, prefill)):
                await read(prefill.prefill(greedy(prompt, 1)))
                await prefill.shows(kv_saves_pending=0)
                holder = SimpleNamespace(id=source.id, fingerprint=prefill.fingerprint)
                await mesh.published(holder, prompt, FrameKind.STATE_CHECKPOINT)
                message = greedy(prompt, 8)
                message.avoid.append(other.address)
                reply, _, share = await run(read(decode.decode(message)))
                assert reply.cached_tokens == 896 and share < 0.1
                assert reply.tokens == (await read(decode.decode(greedy(prompt, 8, tenant="alone")))).tokens

            # The control: with the prefill ranks' ports closed, the same count sees the KV pass.
            with socket.socket() as closed:
                closed.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{closed.getsockname()[1]}"
                groups[0].shard_map = ShardMap(
                    [replace(s, address=address) for s in groups[0].shard_map.shards]
                )
                _, _, share = await run(split(prefill, decode, greedy(prompts[3], 8)))
            assert share > 2


@pytest.mark.parametrize("victim", ["prefill", "decode"])
async def test_a_rank_that_dies_during_a_transfer_changes_no_token(checkpoint, redis_url, victim):
    settings = settings_for(checkpoint("llama"), "tp2", redis=redis_url, max_num_seqs=2)
    prompt, workers, ranks = random_tokens(200), {}, {}

    async with open_mesh(redis_url) as mesh:
        for role in ("prefill", "decode"):
            before = set(ranks_under(psutil.Process()))
            workers[role] = await mesh.launch(role, settings)
            ranks[role] = next(rank for rank in ranks_under(psutil.Process()) if rank not in before)
        prefill, decode = workers.values()
        expected = (await read(decode.decode(greedy(prompt, 8, tenant="alone")))).tokens

        # With one of the sender's ranks suspended, the transfer stops when half of the heads have arrived.
        held = await hold_prefill(prefill, message := greedy(prompt, 8))
        ranks["prefill"].suspend()
        reply = asyncio.create_task(read(decode.decode(message, prefill)))

        async def has_begun():
            return (await decode.status()).kv_bytes_received

        await eventually(has_begun)
        assert not reply.done()
        ranks[victim].kill()
        mesh.services.remove(workers[victim])
        if victim == "decode":
            ranks["prefill"].resume()
            with pytest.raises(grpc.aio.AioRpcError):
                await reply
            held.cancel()  # As the gateway does before it retries on another worker.
            decode = await mesh.launch("decode", settings)
            assert (await split(prefill, decode, greedy(prompt, 8))).tokens == expected
            assert (await decode.status()).prefilled_tokens == 0
        else:
            assert (await reply).tokens == expected
            assert (await decode.status()).prefilled_tokens == 2 * len(prompt)  # No half block was kept.
        with pytest.raises(RunnerLost, match="has ended"):
            await workers[victim].task
