"""Tests workers whose ranks are real processes."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest

from daybreak_core.architectures.registry import open_model
from daybreak_core.sampling_params import SamplingParams
from daybreak_engine.engine import EngineCore
from daybreak_engine.executor import world
from daybreak_engine.executor.replica import start_replicas
from daybreak_engine.kv_agent.calls import Read, Write, Written
from daybreak_engine.kv_cache.access import Pools
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.scheduler.runner_kv import Place
from daybreak_engine.scheduler.step import RunnerLost
from daybreak_engine.worker.kv_transfer.directory import Directory
from kvstore.frame import FrameKind
from testkit.engine import random_tokens, request_with_images
from testkit.mesh.processes import GRANITE, Mesh, alive, daybreak, eventually
from testkit.parallel import flags, settings_for

KINDS = ["tp2", "pp2", "tp2 ep", "dp2", "dp2 ep", "tp2 cp2"]
FOUR_WAY = ["tp2 cp2 pp2", "tp2 dp2 ep"]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}, "min_tokens": 3}


@contextmanager
def replicas_of(settings, lost=lambda error: None):
    replicas = start_replicas(settings, lost)
    try:
        yield replicas
    finally:
        replicas[0].world.close()


def engine_on(runner):
    return EngineCore(runner, max_model_len=1024, max_num_seqs=64, max_num_batched_tokens=512)


async def agents_of(engine, settings):
    agents = engine.runner.kv.agents(Directory(engine).locate, lambda count: None, pytest.fail)
    await agents.serve(settings, "127.0.0.1:1")
    return agents


def stored(engine, settings, names):
    """Return the named blocks and state checkpoints from the engine's cache, in the stored format."""

    async def read():
        found = await Directory(engine).locate(names)
        assert len(found) == len(names)
        places, after = [cached.place for cached in found], max(cached.after for cached in found)
        if isinstance(engine.runner.kv, Pools):
            return engine.runner.kv.read(places)
        return await (await agents_of(engine, settings)).read(Read(places, after))

    return asyncio.run(read())


def requests(tokens):
    """Return three requests.

    The first ends before position 194, where two of Granite's experts tie within float32's rounding.
    """
    return [
        EngineCoreRequest(random_tokens(190), SamplingParams(tokens, prompt_logprobs=0, logprobs=2)),
        EngineCoreRequest(random_tokens(75, seed=1), SamplingParams(tokens, **PENALTIES)),
        EngineCoreRequest(random_tokens(3, seed=2), SamplingParams(tokens // 2)),
    ]


def check_replies(replicas, expected, tokens):
    """Check the replicas' outputs, first with different requests on each, then with all but one idle."""
    engines, work = [engine_on(replica) for replica in replicas], requests(tokens)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda n: engines[n].generate(work[n:]), range(len(engines))))
    for number, own in enumerate(replies):
        assert [reply.token_ids for reply in own] == [reply.token_ids for reply in expected[number:]]
    scores = [[entry.logprob for entry in reply.prompt_logprobs] for reply in (replies[0][0], expected[0])]
    np.testing.assert_allclose(*scores, atol=2e-3)
    (warm,) = engines[-1].generate(work[1:2])
    assert (warm.cached_tokens, warm.token_ids) == (64, expected[1].token_ids)
    return engines[0]


@pytest.mark.parametrize(
    "kinds", [FOUR_WAY[0], *(pytest.param(kinds, marks=pytest.mark.long) for kinds in [*KINDS, FOUR_WAY[1]])]
)
def test_kimi_gives_one_workers_tokens_and_stored_state(checkpoint, kinds):
    settings = settings_for(checkpoint("kimi_k31"))
    alone = engine_on(load_runner(settings, open_model(settings)))
    expected = alone.generate(requests(40))
    with replicas_of(settings_for(checkpoint("kimi_k31"), kinds)) as replicas:
        assert replicas[0].fingerprint == alone.runner.fingerprint
        shared = check_replies(replicas, expected, 40)
        keys = alone.prepare(requests(40)[0]).key_chain.keys
        names = [*map(FrameKind.BLOCK.of, keys), FrameKind.STATE_CHECKPOINT.of(keys[-1])]
        pairs = zip(*(stored(engine, settings, names) for engine in (alone, shared)), strict=True)
        for pair in pairs:
            np.testing.assert_allclose(*(np.frombuffer(data, np.float32) for data in pair), atol=1e-4)
        assert (replicas[0].communication_seconds > 0) == (kinds != "dp2")


@pytest.mark.long
def test_ranks_compute_qwens_mrope_positions_and_store_one_workers_state_checkpoint(checkpoint):
    """Qwen's convolution state has sections of unequal widths, and each rank holds a shard of each."""
    folder = checkpoint("qwen3_5_moe")
    request, settings = request_with_images(folder, SamplingParams(20, logprobs=0)), settings_for(folder)
    with replicas_of(settings_for(folder, "tp2 pp2 ep")) as (ranks,):
        engines = engine_on(load_runner(settings, open_model(settings))), engine_on(ranks)
        scores = [[entry.logprob for entry in each.generate([request])[0].logprobs] for each in engines]
        np.testing.assert_allclose(*scores, atol=1e-4)
        key = engines[0].prepare(request).key_chain.keys[-1]
        names = [FrameKind.STATE_CHECKPOINT.of(key)]
        state_checkpoints = (np.frombuffer(stored(each, settings, names)[0], np.float32) for each in engines)
        np.testing.assert_allclose(*state_checkpoints, atol=1e-4)


@pytest.mark.long
def test_the_stages_expert_counts_are_joined_and_not_multiplied(checkpoint):
    settings = settings_for(checkpoint("granitemoe"))
    alone = engine_on(load_runner(settings, open_model(settings)))
    alone.generate(requests(4))
    expected = alone.runner.usage()
    with replicas_of(settings_for(checkpoint("granitemoe"), "tp2 pp2")) as (replica,):
        engine_on(replica).generate(requests(4))
        np.testing.assert_array_equal(replica.usage().expert_tokens, expected.expert_tokens)
        assert replica.usage().layers.tolist() == expected.layers.tolist() and replica.usage().memory_bytes


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["tp2 pp2", "tp4 cp2"])
def test_int8_blocks_move_between_parallel_sizes_with_their_scales(checkpoint, kinds):
    """No all-reduce precedes the first layer's KV, so its bytes are equal at any parallel size."""
    folder, request = checkpoint("granitemoe", real_heads=True), requests(4)[1]
    settings = settings_for(folder, kv_cache_dtype="int8")
    model = open_model(settings)
    alone = engine_on(load_runner(settings, model))
    with replicas_of(settings_for(folder, kinds, kv_cache_dtype="int8")) as (ranks,):
        assert (ranks.fingerprint, ranks.block_bytes) == (alone.runner.fingerprint, alone.runner.block_bytes)
        engines, layer = (alone, engine_on(ranks)), ranks.block_bytes // model.architecture.num_layers
        for engine in engines:
            engine.generate([request])
        names = list(map(FrameKind.BLOCK.of, alone.prepare(request).key_chain.keys))
        for own, shared in zip(*(stored(engine, settings, names) for engine in engines), strict=True):
            assert own[:layer] == shared[:layer]

        async def write_and_read(tokens):
            agents, data = await agents_of(engines[1], settings), alone.runner.kv.read_block(0, 0, tokens)
            places = [Place(FrameKind.BLOCK, 11, tokens)]
            assert await agents.write(Write(0, places, [memoryview(data)], 0)) == Written(1)
            assert await agents.read(Read(places, 0)) == [data]

        for tokens in (32, 13):
            asyncio.run(write_and_read(tokens))


@pytest.fixture(scope="module")
def granite_replies():
    with TemporaryDirectory() as folder:  # Each packing takes 5 GB.
        settings = settings_for(Path(folder, "unused"), model=GRANITE)
        return engine_on(load_runner(settings, open_model(settings))).generate(requests(16))


@pytest.mark.long
@pytest.mark.parametrize("kinds", [*KINDS, FOUR_WAY[0]])
def test_granite_gives_one_workers_tokens(granite_replies, kinds):
    with (
        TemporaryDirectory() as folder,
        replicas_of(settings_for(Path(folder, "unused"), kinds, model=GRANITE)) as replicas,
    ):
        check_replies(replicas, granite_replies, 16)
        # In float32 the model packs to 5,540 MB. A replica has all but its experts, which are 4,830.
        share = {"dp2": 5540, "dp2 ep": 710 + 4830 / 2}.get(kinds, 5540 / replicas[0].ranks)
        for rank in ranks_under(psutil.Process()):
            mapped = sum(area.rss for area in rank.memory_maps() if area.path.endswith(".pack"))
            assert mapped / 1e6 == pytest.approx(share, rel=0.05)


def ranks_under(process):
    return [
        child
        for child in process.children(recursive=True)
        if "daybreak_engine.executor.rank" in child.cmdline()
    ]


@pytest.mark.long
def test_a_frozen_rank_ends_the_step_and_the_other_ranks(checkpoint, monkeypatch):
    losses = []
    with replicas_of(settings_for(checkpoint("llama"), "tp2"), losses.append) as (replica,):
        monkeypatch.setattr(world, "SILENCE_SECONDS", 3)
        ranks = ranks_under(psutil.Process())
        ranks[1].send_signal(signal.SIGSTOP)
        with pytest.raises(RunnerLost, match="Rank 1 has not answered"):
            engine_on(replica).generate(requests(4))
        eventually(lambda: losses)
        assert not alive(ranks)


@pytest.mark.long
def test_a_worker_whose_rank_dies_is_replaced_and_its_stream_goes_on(checkpoint, tmp_path):
    arguments = checkpoint("granitemoe"), "--cache-dir", tmp_path, "--prefill", 0, *flags("dp2 ep")
    with Mesh(*arguments) as mesh, ThreadPoolExecutor() as threads:

        def ask():
            return mesh.complete([1, 2, 3], max_tokens=300, seed=1)["choices"][0]["token_ids"]

        assert [service["state"] for service in mesh.services("decode")] == ["ready"] * 2
        expected, before = ask(), mesh.services("decode")
        assert all(service["communication_seconds"] > 0 for service in before if service["decoded_tokens"])
        ranks, stream = ranks_under(psutil.Process(mesh.process.pid)), threads.submit(ask)
        eventually(lambda: mesh.total("decoded_tokens") > 320)
        ranks[1].kill()
        gone = {service["id"] for service in before}
        eventually(lambda: not gone & {service["id"] for service in mesh.services()}, seconds=3)
        eventually(lambda: not alive(ranks), seconds=3)
        assert stream.result() == expected
        assert "Rank 1 has ended" in mesh.output
        assert "Traceback" not in mesh.output
        everything = mesh.descendants()
    eventually(lambda: not alive(everything), seconds=10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nnodes 2", "does not divide the 1 ranks"),
        ("--nnodes 2 --tensor-parallel-size 2", "same --mesh-token"),
        ("--nnodes 2 --tensor-parallel-size 2 --mesh-token t", "Add --prefill 0"),
        ("--node-rank 1", "runs from 0 to 0"),
        ("--master-port 1234", "Add --nnodes"),
        pytest.param(
            "--tensor-parallel-size 3 --prefill 0", "sizes that work are 1, 2", marks=pytest.mark.long
        ),
    ],
)
def test_flags_that_cannot_work_are_refused(checkpoint, arguments, message):
    result = daybreak("serve", checkpoint("granitemoe"), "--port", 0, "--grpc-port", 0, *arguments.split())
    assert result.returncode == 1
    assert message in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr
