"""Tests every family's layers sharded over gloo. Ranks are threads here, so torch is imported only once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.errors import SetupError
from daybreak_engine.backends.reference import Backend
from daybreak_engine.distributed.collectives import WaitTimer
from daybreak_engine.distributed.parallel_config import ParallelConfig
from daybreak_engine.distributed.rendezvous import place
from daybreak_engine.distributed.size_checks import check_parallel_sizes
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models import build_network
from daybreak_engine.runner.model_runner import ModelRunner, load_runner
from daybreak_engine.runner.persistent_batch import SequenceSpan
from daybreak_engine.weights.loader import load_model
from testkit.checkpoints import is_dense
from testkit.engine import random_tokens
from testkit.parallel import gloo_group, settings_for

# The ends of the steps: two prefill chunks that end inside pages, then decode steps that are captured and
# replayed.
ENDS = [21, 150, *range(151, 165)]


def logits_of(runner, ends=ENDS, seed=0):
    tokens, rows = np.array(random_tokens(ends[-1], seed), np.int32), []
    pages, slot = np.arange(6, dtype=np.int32)[::-1], 1 if runner.num_slots else 0
    for start, end in zip([0, *ends], ends, strict=False):
        rows += runner.logits([SequenceSpan(tokens[start:end], start, pages, slot)])[-1:]
    return rows


def on_ranks(settings, work):
    """Run `work(runner, replica)` on every rank, and return the result of each replica's sampling rank."""
    config, store, model = ParallelConfig.of(settings), dist.HashStore(), open_model(settings)

    def run(rank):
        made = []

        def new_group(ranks):
            made.append(ranks)
            if rank not in ranks:
                return None
            return gloo_group(dist.PrefixStore(str(len(made)), store), ranks.index(rank), len(ranks))

        def placed(whole, depth):
            check_parallel_sizes(config, whole.divisions, depth)
            return place(config, rank, new_group, whole.ops.device, depth, WaitTimer())

        loaded = load_model(settings, model, "text", placed)
        runner = ModelRunner(loaded, replace(settings, enforce_eager=config.exchanges_tokens), model)
        result = work(runner, config.coordinates(rank).replica)
        if loaded.placement.exchange:
            loaded.placement.exchange.assist()
        return result

    with ThreadPoolExecutor(config.world_size) as threads:
        results = list(threads.map(run, range(config.world_size)))
    return [
        results[ranks[-config.tp_size]] for ranks in config.groups(lambda coordinates: coordinates.replica)
    ]


def alone(folder, **options):
    settings = settings_for(folder, **options)
    return load_runner(settings, open_model(settings))


def cases():
    for family in FAMILIES:
        for kinds in ("tp2", "pp2", "tp2 cp2", "tp2 ep", "dp2 ep", "tp4 cp2 pp2", "tp2 dp2 pp2 ep"):
            is_quick = family in ("granitemoe", "kimi_k31", "glm5_next") and len(kinds) < 10
            is_quick |= (family, kinds) == ("qwen3_5_moe", "tp2 ep")
            if not (is_dense(family) and "ep" in kinds):
                yield pytest.param(family, kinds, marks=() if is_quick else pytest.mark.long)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(("family", "kinds"), list(cases()))
def test_ranks_give_one_workers_logits(checkpoint, family, kinds, caplog):
    """Each replica gets different tokens and a different number of steps."""
    folder = checkpoint(family, **({"mxfp4": True} if family == "kimi_k31" else {}))

    def work(runner, replica):
        return logits_of(runner, ENDS[: len(ENDS) - 5 * replica], seed=replica)

    for replica, rows in enumerate(on_ranks(settings_for(folder, kinds), work)):
        torch.testing.assert_close(rows, work(alone(folder), replica), atol=2e-4, rtol=0)
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("granitemoe", "tp2"),
        ("kimi_k31", "tp2 cp2"),
        *(
            pytest.param(family, kinds, marks=pytest.mark.long)
            for family in ("granitemoe", "deepseek_v32", "glm5_next")
            for kinds in ("pp2", "tp4 cp2 pp2")
        ),
    ],
)
def test_ranks_share_int8_pages_and_map_their_own_latents(checkpoint, tmp_path, family, kinds):
    """Ranks add in another order, so an int8 value may round the other way.

    That error is less than int8's own.
    """
    folder = checkpoint(family, **({"real_heads": True} if family == "granitemoe" else {}))
    options = {"kv_cache_dtype": "int8", "kv_cache_memory_bytes": 1 << 25}
    mapped = {} if family == "granitemoe" else {"latent_pool_dir": tmp_path}
    (rows,) = on_ranks(settings_for(folder, kinds, **options, **mapped), lambda runner, _: logits_of(runner))
    expected, unrounded = (torch.stack(logits_of(alone(folder, **each))) for each in (options, {}))
    assert (torch.stack(rows) - expected).abs().median() < (unrounded - expected).abs().median() / 2


@pytest.mark.parametrize("family", ["granitemoe", "glm5_next"])
def test_the_reference_supports_decode_context_parallelism(checkpoint, family):
    settings = settings_for(checkpoint(family), "tp2 cp2", backend="reference")
    (rows,) = on_ranks(settings, lambda runner, _: logits_of(runner))
    torch.testing.assert_close(rows, logits_of(alone(checkpoint(family))), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["granitemoe", "kimi_k31"])
def test_ranks_that_share_a_context_hold_it_in_their_share_of_the_memory(checkpoint, family):
    pool = {"kv_cache_memory_bytes": 4_000_000, "max_num_seqs": 1}
    (tokens,) = on_ranks(
        settings_for(checkpoint(family), "tp2 cp2", **pool), lambda r, _: r.num_pages * r.page_tokens
    )
    single = alone(checkpoint(family), **pool)
    assert tokens >= 2 * single.num_pages * single.page_tokens


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "w4a8"])
@pytest.mark.parametrize("kinds", ["tp4 cp2", "tp2 dp2 ep"])
def test_at_one_parallel_size_the_bits_depend_on_neither_chunks_nor_replica(checkpoint, kinds, scheme):
    settings = settings_for(checkpoint("kimi_k3"), kinds, quantization=scheme)

    def work(runner, _):
        first = logits_of(runner, [97, 98, 99, 100])[-1:]
        runner.kv.clear_slot(1)
        return first + logits_of(runner, [3, 100])[-1:]

    first, *others = (row for rows in on_ranks(settings, work) for row in rows)
    assert all(torch.equal(first, other) for other in others)
    exact, whole = (
        logits_of(alone(checkpoint("kimi_k3"), **o), [100])[0] for o in ({}, {"quantization": scheme})
    )
    assert (first - exact).norm() < 3 * (whole - exact).norm()


@pytest.mark.parametrize(
    ("family", "kinds", "message"),
    [
        ("kimi_k31", "tp3", r"--tensor-parallel-size 3 .* heads\. The sizes that work are 1, 2, 4\."),
        ("llama", "pp9", "--pipeline-parallel-size is 9, .* The sizes that work are 1 to"),
        ("llama", "tp2 ep", "this has none"),
        ("granitemoe", "dp64 ep", "--data-parallel-size 64 .* experts. The sizes that work are 1"),
        ("llama", "cp2", "must divide --tensor-parallel-size"),
        ("granitemoe", "ep", "no ranks to spread"),
    ],
)
def test_a_parallel_size_that_does_not_divide_is_refused_with_those_that_do(
    checkpoint, family, kinds, message
):
    settings = settings_for(checkpoint(family), kinds)
    model, whole = open_model(settings), WeightScope(Backend(torch.device("cpu")))
    depth = build_network(whole, model).num_layers
    with pytest.raises(SetupError, match=message):
        check_parallel_sizes(ParallelConfig.of(settings), whole.divisions, depth)
