"""Tests that killing every worker bans no prompt, and that a request that breaks workers is banned."""

import asyncio
import contextlib
import random

import pytest

import daybreak
from testkit.mesh.cluster import Cluster, eventually
from testkit.mesh.faulty_service import HANGING_POISON, LATE_POISON, POISON
from testkit.toy_runner import expected_reply


async def check_stream(client, seed, count, on_token=lambda: None):
    prompt, tokens = random.Random(seed).choices(range(8, 250), k=100), []
    async for delta in client.generate_stream(prompt, max_tokens=count, ignore_eos=True, seed=0):
        tokens += delta.token_ids
        if delta.token_ids:
            on_token()
    assert tokens == expected_reply(prompt, count, slots=True)


@pytest.mark.parametrize(
    ("workers", "rounds"),
    [
        ({"decode": 1}, 5),
        pytest.param({"decode": 1}, 20, marks=pytest.mark.long),
        pytest.param({"prefill": 1, "decode": 1}, 20, marks=pytest.mark.long),
        pytest.param({"prefill": 2, "decode": 2}, 20, marks=pytest.mark.long),
    ],
    ids=str,
)
async def test_killing_all_workers_at_each_first_token_fails_no_request(
    checkpoint, tmp_path, workers, rounds
):
    """Steps are slow and small, so most streams gain nothing between two kills."""
    options = {"toy": True, "step_seconds": 0.02, "max_num_batched_tokens": 64}
    async with (
        Cluster(checkpoint("llama"), tmp_path, {"gateway": 1} | workers, **options) as cluster,
        cluster.client() as client,
    ):
        flowing = asyncio.Event()
        streams = asyncio.gather(*(check_stream(client, n, 10 * rounds, flowing.set) for n in range(6)))
        streams.add_done_callback(lambda _: flowing.set())
        for _ in range(rounds):
            await flowing.wait()
            assert not streams.done(), streams.result()
            victims = [service.process for service in cluster.services if service.role != "gateway"]
            for process in victims:
                process.kill()
            for process in victims:
                process.wait()
            await cluster.replace_the_dead()
            await asyncio.sleep(0.1)  # For the tokens that were on their way.
            if not streams.done():
                flowing.clear()
        await streams
        await asyncio.gather(*(check_stream(client, n, 5) for n in range(6)))
        assert "set aside" not in cluster.log


@pytest.mark.parametrize("rounds", [5, pytest.param(20, marks=pytest.mark.long)])
async def test_killing_all_workers_bans_no_prompt_that_clients_abandon_and_resend(
    checkpoint, tmp_path, rounds
):
    options = {"toy": True, "step_seconds": 0.02, "max_num_batched_tokens": 64}
    async with (
        Cluster(checkpoint("llama"), tmp_path, {"gateway": 1, "decode": 1}, **options) as cluster,
        cluster.client() as client,
    ):
        for _ in range(rounds):
            flowing = asyncio.Event()
            streams = asyncio.gather(*(check_stream(client, n, 500, flowing.set) for n in range(6)))
            streams.add_done_callback(lambda _, flowing=flowing: flowing.set())
            await flowing.wait()
            assert not streams.done(), streams.result()
            streams.cancel()
            await asyncio.gather(streams, return_exceptions=True)
            [worker] = cluster.of("decode")
            worker.process.kill()
            worker.process.wait()
            await cluster.restore()
        await asyncio.gather(*(check_stream(client, n, 20) for n in range(6)))
        assert "set aside" not in cluster.log


@contextlib.asynccontextmanager
async def restarting(cluster):
    async def restart():
        while True:
            await asyncio.sleep(0.2)
            await cluster.replace_the_dead()

    task = asyncio.create_task(restart())
    try:
        yield
    finally:
        task.cancel()


@pytest.mark.parametrize(
    ("poison", "workers"),
    [
        (LATE_POISON, {"decode": 1}),
        pytest.param(POISON, {"prefill": 1, "decode": 2}, marks=pytest.mark.long),
        pytest.param(LATE_POISON, {"prefill": 1, "decode": 2}, marks=pytest.mark.long),
        pytest.param(HANGING_POISON, {"decode": 1}, marks=pytest.mark.long),
    ],
    ids=str,
)
async def test_only_the_request_that_breaks_workers_is_banned(checkpoint, tmp_path, poison, workers):
    options = {"toy": True, "step_timeout": 2, "route": "split"}  # By default, so short a prompt stays local.
    async with (
        Cluster(checkpoint("llama"), tmp_path, {"gateway": 1} | workers, **options) as cluster,
        cluster.client() as client,
        restarting(cluster),
    ):
        bystanders = asyncio.gather(*(check_stream(client, seed, 200) for seed in range(4)))
        with pytest.raises(daybreak.UnavailableError, match=r"failed .* set aside"):
            await client.generate(poison, max_tokens=99, ignore_eos=True)
        await bystanders
        with pytest.raises(daybreak.InvalidRequestError, match="request_set_aside"):
            await client.generate(poison, max_tokens=9)
        # Four attempts, of which the first two may each have a prefill and a decode worker.
        assert cluster.log.count("is ready; its peers") <= 1 + sum(workers.values()) + 4 + 2 * (
            "prefill" in workers
        )


@pytest.mark.long
async def test_a_request_is_not_blamed_for_another_gateways_poison(checkpoint, tmp_path):
    """Steps are slow, so both requests reach each restarted worker before either has a token."""
    roles = {"gateway": 2, "decode": 1}
    async with (
        Cluster(checkpoint("llama"), tmp_path, roles, toy=True, step_seconds=0.3) as cluster,
        cluster.client() as client,
        cluster.client(first=1) as other_client,
        restarting(cluster),
    ):
        innocent = asyncio.ensure_future(check_stream(other_client, 0, 8))
        with pytest.raises(daybreak.UnavailableError, match="set aside"):
            await client.generate(POISON, max_tokens=9)
        await innocent


@pytest.mark.parametrize(
    "poison",
    [HANGING_POISON, *(pytest.param(poison, marks=pytest.mark.long) for poison in (POISON, LATE_POISON))],
    ids=str,
)
async def test_a_request_is_banned_although_its_client_gives_up_first(checkpoint, tmp_path, poison):
    roles = {"gateway": 1, "decode": 1}
    async with (
        Cluster(checkpoint("llama"), tmp_path, roles, toy=True, step_timeout=1) as cluster,
        cluster.client() as client,
    ):
        for _ in range(4):
            with pytest.raises((TimeoutError, daybreak.UnavailableError)):
                await asyncio.wait_for(client.generate(poison, max_tokens=99, ignore_eos=True), 0.6)
            await asyncio.to_thread(cluster.of("decode")[0].process.wait, 10)
            await cluster.restore()
            await asyncio.sleep(0.7)  # The gateway waits to see whether the death was part of an outage.
        with pytest.raises(daybreak.InvalidRequestError, match="request_set_aside"):
            await asyncio.wait_for(client.generate(poison, max_tokens=99), 10)
        await check_stream(client, 0, 8)


@pytest.mark.parametrize("fault", ["raise", pytest.param("crash", marks=pytest.mark.long)])
async def test_a_request_outlasts_workers_that_fail_on_any_step(checkpoint, tmp_path, fault):
    (tmp_path / "broken").write_text(fault)
    async with (
        Cluster(checkpoint("llama"), tmp_path, {"gateway": 1, "decode": 1}, toy=True) as cluster,
        cluster.client() as client,
        restarting(cluster),
    ):
        stream = asyncio.ensure_future(check_stream(client, 0, 8))

        async def has_lost_enough_workers():
            return stream.done() or cluster.log.count("is ready; its peers") > (3 if fault == "raise" else 6)

        await eventually(has_lost_enough_workers)
        (tmp_path / "broken").unlink()
        await stream
        assert "set aside" not in cluster.log
