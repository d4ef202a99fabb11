"""Tests that each stream equals its undisturbed run, whatever fails and when. FAULT_SEED picks the run."""

import asyncio
import itertools
import os
import random

import pytest

from testkit.mesh.cluster import OTHER_KEY, STAGES, Cluster
from testkit.mesh.traffic import WORDS, answer, random_request
from testkit.toy_runner import expected_reply

SEED = int(os.environ.get("FAULT_SEED", 0))
SPARES = {"gateway": 2, "vision": 2, "prefill": 2, "decode": 2}
# Prompts take several steps, and some choices always wait at the gateway.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
STREAMS_A_FAULT = 8
EVERY_FAULT = [
    *itertools.product((*SPARES, "redis"), ("kill", "freeze", "cut"), STAGES),
    *(("decode", "drain", stage) for stage in STAGES[1:]),
    *(("prefill", "drain", stage) for stage in STAGES[1:3]),
    ("vision", "drain", "encode"),
    ("gateway", "drain", "decode"),
]
SOME_FAULTS = [
    ("vision", "kill", "encode"),
    ("prefill", "kill", "kv-transfer"),
    ("decode", "kill", "decode"),
    ("decode", "freeze", "decode"),
    ("decode", "drain", "decode"),
    ("gateway", "kill", "decode"),
    ("redis", "kill", "prefill"),
]


# The stages in which a role is sure to be busy.
OWN_STAGES = {
    "vision": ["encode"],
    "prefill": STAGES[1:3],
    "decode": ["decode"],
    "gateway": ["decode"],
    "redis": [],
}
# Faults that find their target idle prove less, so those whose target is sure to be busy run twice.
EVERY_FAULT += [
    (role, kind, stage) for role, kind, stage in EVERY_FAULT if stage in OWN_STAGES[role] and kind != "drain"
]
RECOVERIES = ("Trying request", "The rest is computed here", "Redis is away", "Resuming request")


def count_recoveries(cluster):
    return sum(map(cluster.log.count, RECOVERIES))


async def survive(cluster, faults, schemas=True):
    """Inject each fault under load, check the replies, and return the faults that caused a recovery."""
    rng, numbers, felt = random.Random(SEED), itertools.count(), []
    for target, kind, stage in faults:
        requests = [random_request(rng, next(numbers), schemas) for _ in range(STREAMS_A_FAULT)]
        for request in requests:
            request["resumable"] |= target == "gateway"
        # The reference run is another tenant's, so it leaves nothing in the caches for the second run.
        async with cluster.client(OTHER_KEY) as client:
            calm = await asyncio.gather(*(answer(client, r | {"resumable": False}) for r in requests))
        cluster.arm(stage)
        recoveries = count_recoveries(cluster)
        async with cluster.client() as client:
            streams = asyncio.gather(*(answer(client, request) for request in requests))
            async with cluster.fault(target, kind):
                assert not streams.done()
                assert await streams == calm, f"{kind} {target} at {stage}"
        if count_recoveries(cluster) > recoveries:
            felt.append((target, kind, stage))
        else:  # Any other fault may find its target idle.
            assert kind == "drain" or stage not in OWN_STAGES[target], f"{kind} {target} at {stage} missed"
    await cluster.wait_until_idle()
    assert "Traceback" not in cluster.log
    assert not any(secret in cluster.log for secret in (*WORDS[:5], OTHER_KEY))
    print(f"{next(numbers)} streams and {len(faults)} faults, of which {len(felt)} needed a recovery.")
    return felt


async def test_some_faults(checkpoint, tmp_path):
    roles = SPARES | {"prefill": 1}  # The decode worker can take over from the only prefill worker.
    async with Cluster(checkpoint("idefics3"), tmp_path, roles, toy=True, **SMALL) as cluster:
        await survive(cluster, SOME_FAULTS, schemas=False)  # The toy model takes no mask.


@pytest.mark.long
@pytest.mark.timeout(1800)
async def test_every_fault_on_a_hybrid_model_that_sees(checkpoint, tmp_path):
    faults = random.Random(SEED).sample(EVERY_FAULT, len(EVERY_FAULT))
    settings = SMALL | {"cache_dir": tmp_path, "threads": 1, "max_model_len": 4096}
    async with Cluster(checkpoint("kimi_k31"), tmp_path, SPARES, step_seconds=0.002, **settings) as cluster:
        assert len(await survive(cluster, faults)) >= 50


@pytest.mark.long
async def test_a_drain_moves_state(checkpoint, tmp_path):
    async def tokens(client, seed, count):
        prompt = random.Random(seed).choices(range(8, 250), k=100)
        reply = await client.generate(prompt, max_tokens=count, ignore_eos=True, seed=0)
        assert reply.token_ids == expected_reply(prompt, count, slots=True)

    roles = {"gateway": 1, "decode": 2}
    async with Cluster(checkpoint("llama"), tmp_path, roles, toy=True) as cluster, cluster.client() as client:
        cluster.arm("decode")
        streams = asyncio.gather(*(tokens(client, seed, 150) for seed in range(6)))
        async with cluster.fault("decode", "drain"):
            await streams
            [target] = [e for e in await cluster.status() if e["role"] == "decode" and e["state"] == "ready"]
        # The target computed only its own prompts. The other replies migrated with their KV cache.
        moved = await cluster.metric("migrations_total")
        assert (target["prefilled_tokens"], "Trying request" in cluster.log) == (100 * (6 - moved), False)
        assert target["kv_bytes_received"] > moved * 120 * 8 > 0
