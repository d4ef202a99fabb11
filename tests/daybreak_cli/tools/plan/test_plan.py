"""Checks `daybreak plan` against published sizes, hand calculations and the engine's own rules."""

import random
import re

import pytest
import yaml

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.tools.plan import hardware
from daybreak_cli.tools.plan.cluster import MAX_UTILIZATION, waiting_seconds
from daybreak_cli.tools.plan.footprint import footprint_of
from daybreak_cli.tools.plan.hardware import PROFILES, Hardware, load_hardware, profile_names
from daybreak_cli.tools.plan.request import PlannedRequest
from daybreak_cli.tools.plan.timing import StepShape
from daybreak_cli.tools.plan.traffic import Traffic
from daybreak_cli.tools.plan.workers import CapacityPlanner
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.distributed.parallel_config import ParallelConfig, check_hosts
from tests.daybreak_cli.tools.plan.configs import write_kimi_k31
from tests.daybreak_cli.tools.plan.helpers import as_json, run

MIB, GIB = 2**20, 2**30
# Llama 3 70B.
LARGE = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    (folder / "config.json").write_text(str(LARGE | {"model_type": "llama"}).replace("'", '"'))
    return folder


def profile(tmp_path, **changes):
    """Write a copy of the h100 profile with some keys changed, and return its path."""
    text = (PROFILES / "h100.toml").read_text().partition("[sources]")[0]
    for key, value in changes.items():
        text = re.sub(rf"(?m)^{key} = .*\n", "", text) + f"{key} = {value}\n"
    (path := tmp_path / "own.toml").write_text(text)
    return path


def test_kimi_k31_has_the_published_byte_counts(tmp_path):
    (write_kimi_k31(tmp_path) / "preprocessor_config.json").unlink()
    plan = as_json("plan", tmp_path, "--hardware", "h200")
    footprint = plan["footprint"]
    states = {each["name"]: each for each in footprint["states"]}
    assert states["latents"]["bytes"] + states["k_pe"]["bytes"] == 27_648
    assert states["index_keys"]["bytes"] == 6_144
    assert footprint["kv_bytes_per_token"] * 2**20 == 33 * GIB
    assert states["recurrent"]["bytes"] == 414 * MIB
    # The published figure is for bfloat16. Daybreak keeps these values in float32.
    assert round(states["convolution"]["values"] * 2 / MIB, 1) == 14.6
    assert footprint["state_bytes_per_sequence"] == 414 * MIB + 4 * states["convolution"]["values"]
    assert footprint["state_bytes_per_sequence"] // footprint["kv_bytes_per_token"] // 1000 == 13
    # The sum of Kimi K3's 497,220 tensors, and an indexer in each of 24 layers.
    indexers = 24 * 2 * (4096 * 1536 + 128 * 7168 + 32 * 7168 + 2 * 128)
    assert footprint["checkpoint_bytes"] == pytest.approx(1_560_860_324_864 + indexers, rel=2e-5)
    # In memory, the scale of an expert's 32 values takes two bytes and not one.
    grown = footprint["checkpoint_bytes"] + 92 * 896 * 3 * 3072 * 3584 / 32
    assert sum(footprint["weight_bytes"]["none"].values()) == pytest.approx(grown, rel=0.001)
    assert plan["predicted"] and plan["cluster"] is None


def test_a_dense_model_matches_a_hand_calculation(large):
    plan = as_json("plan", large, "--hardware", "h100", "--input-len", 8192)
    assert plan["footprint"]["weight_bytes"]["none"]["text"] == pytest.approx(2 * 70.55e9, rel=0.001)
    assert plan["footprint"]["kv_bytes_per_token"] == 80 * 2 * 8 * 128 * 2
    assert plan["alone"]["widths"]["tensor_parallel_size"] == 2
    prefill, decode = (plan["alone"]["phases"][name] for name in ("prefill", "decode"))
    assert (prefill["limit"], decode["limit"]) == ("compute", "memory")
    reading = (2 * 69.5e9 + 8256 * 327_680) / 2 / (3350e9 * 0.7)
    assert decode["seconds"] * decode["shares"]["memory"] == pytest.approx(reading, rel=0.02)
    products = 8192 * (68.45e9 + 80 * 4096 * 2 * 8192) / 2
    assert prefill["seconds"] * prefill["shares"]["compute"] == pytest.approx(
        products / (989e12 / 4), rel=0.02
    )


def test_a_slow_link_becomes_the_limit(large, tmp_path):
    slow = profile(tmp_path, link_gb_per_second=1)
    assert as_json("plan", large, "--hardware", slow)["alone"]["phases"]["prefill"]["limit"] == "link"


def test_only_parallel_sizes_that_divide_the_model_are_tried(checkpoint):
    settings = Settings(model=str(checkpoint("granitemoe")))
    planner = CapacityPlanner(settings, model := open_model(settings), load_hardware("ascend-a3", settings))
    configs = [worker.parallel_config for worker in planner.workers(64)]
    heads, layers = model.architecture.layer_specs[0].attention.heads, model.architecture.num_layers
    assert {config.tp_size for config in configs} == {n for n in (1, 2, 4, 8, 16) if heads % n == 0}
    assert max(config.pp_size for config in configs) <= layers
    assert any(config.exchanges_tokens for config in configs)
    experts = model.architecture.layer_specs[0].mlp.experts
    assert all(config.tp_size * config.dp_size <= experts for config in configs if config.expert_parallel)
    assert all(16 % config.world_size == 0 or config.world_size % 16 == 0 for config in configs)
    single_rank = next(planner.workers(1))
    one, many = (single_rank.stage_times(StepShape(n, n, 1), n)[0].memory for n in (1, 64))
    assert many > one  # A larger batch reads more distinct experts.


@pytest.mark.parametrize("seed", range(4))
def test_a_proposal_meets_its_target_and_grows_with_the_rate(large, tmp_path, seed):
    rng, devices = random.Random(seed), []
    ttft, tpot, length = rng.randint(1500, 4000), rng.randint(25, 80), rng.randint(100, 4000)
    for rate in (rng.uniform(0.1, 2), rng.uniform(20, 40)):
        flags = "--request-rate", rate, "--ttft", ttft, "--tpot", tpot, "--input-len", length
        values = tmp_path / "values.yaml"
        cluster = as_json("plan", large, "--hardware", "h100", *flags, "--helm-values", values)["cluster"]
        assert cluster["ttft_seconds"] <= ttft / 1000 and cluster["tpot_seconds"] <= tpot / 1000
        for role in ("prefill", "decode"):
            pool, written = cluster["roles"][role], yaml.safe_load(values.read_text())[role]
            options = {name.replace("-", "_"): value for name, value in written["options"].items()}
            settings = resolve(options | {"role": role, "redis": "redis://r", "mesh_token": "t"}, None, {})
            check_hosts(settings)
            assert written["replicas"] * ParallelConfig.of(settings).world_size == pool["devices"]
            assert pool["busy"] <= MAX_UTILIZATION and pool["memory"]["total"] <= 79 * GIB
        decode = cluster["roles"]["decode"]
        assert decode["count"] * decode["phase"]["tokens_per_second"] >= rate * 128
        assert decode["memory"]["tokens"] >= decode["max_num_seqs"] * (length + 128)
        devices.append(cluster["devices"])
    assert devices[0] < devices[1]


def test_a_plan_says_when_transfers_set_its_size(large, tmp_path):
    def planned(rate):
        own = profile(tmp_path, transfer_gb_per_second=rate)
        plan = as_json("plan", large, "--hardware", own, "--request-rate", 20)
        return plan["cluster"]["devices"], [note for note in plan["notes"] if "transfer_gb" in note]

    (many, (note,)), (few, notes) = planned(0.1), planned(100)
    assert many > few and not notes and "prefill and decode" in note and "0.1 GB" in note


def test_a_plan_says_when_its_pools_shorten_the_context(large):
    def planned(*flags):
        plan = as_json("plan", large, "--hardware", "h100", "--request-rate", 1, *flags)
        capacity = min(plan["cluster"]["roles"][role]["memory"]["tokens"] for role in ("prefill", "decode"))
        return capacity, [note for note in plan["notes"] if "--max-model-len" in note]

    (short, (note,)), (long, notes) = planned(), planned("--max-model-len", "128K")
    assert short < 131072 <= long and f"{short:,}" in note and not notes


def test_cards_that_are_linked_in_pairs_use_only_their_own_links(large, tmp_path):
    def link_seconds(**changes):
        own = profile(tmp_path, collective_microseconds=0, **changes)
        prefill = as_json("plan", large, "--hardware", own)["alone"]["phases"]["prefill"]
        return prefill["seconds"] * prefill["shares"]["link"]

    assert link_seconds(pairwise_links="true") == pytest.approx(7 * link_seconds(), rel=0.02)


def test_vision_and_store_nodes_follow_their_traffic(checkpoint, tmp_path):
    def roles(*flags):
        small = profile(tmp_path, devices_per_host=1, store_gib=1)
        plan = as_json("plan", checkpoint("kimi_k31"), "--hardware", small, "--request-rate", 100, *flags)
        return {role: pool["count"] for role, pool in plan["cluster"]["roles"].items()}

    plain, with_images = roles(), roles("--images", 40, "--prefix-len", 1000, "--cache-seconds", 60)
    assert (plain["vision"], plain["kvstore"]) == (1, 0) and with_images["vision"] > 1
    longer = roles("--images", 40, "--prefix-len", 1000, "--cache-seconds", 600)
    assert longer["kvstore"] == pytest.approx(10 * with_images["kvstore"], rel=0.01)


@pytest.mark.parametrize(
    ("new", "reply", "state_checkpoints"),
    # A long prompt has a state checkpoint every 8K tokens. The long reply is saved at 80, 96, 112, 128, 144,
    # 162 and 182 blocks, and at its end.
    [(1024, 256, (1, 1)), (65536, 256, (9, 1)), (1024, 4096, (1, 8))],
)
def test_store_nodes_get_every_state_checkpoint_that_a_worker_saves(
    checkpoint, new, reply, state_checkpoints
):
    settings = Settings(model=str(checkpoint("kimi_k31")))
    planner = CapacityPlanner(settings, open_model(settings), load_hardware("h100", settings))
    sizes = footprint_of(planner.unsharded)
    request = PlannedRequest(planner, sizes, Traffic(new, reply, prefix_len=1024))
    assert [request.stored_prompt_bytes, request.stored_reply_bytes] == [
        2 * (tokens * sizes.kv_bytes_per_token + count * sizes.state_bytes_per_sequence)
        for tokens, count in zip((new, reply), state_checkpoints, strict=True)
    ]


def test_a_context_too_long_for_a_rank_gets_context_parallelism(checkpoint, tmp_path):
    flags = "--kv-cache-memory-bytes", "1G", "--max-model-len", "1M", "--hardware", "h100"
    plan = as_json("plan", checkpoint("kimi_k31"), *flags)
    assert plan["alone"]["widths"]["decode_context_parallel_size"] > 1
    assert plan["alone"]["memory"]["tokens"] >= 2**20


def test_the_queueing_delay_matches_a_simulation():
    rng, free, now, waits = random.Random(0), [0.0] * 3, 0.0, []
    for _ in range(40_000):
        now += rng.expovariate(2.25)
        start = max(now, free.pop(0))
        waits.append(start - now)
        free.append(start + 1)
    assert waiting_seconds(1, 2.25, 3) == pytest.approx(sum(waits) / len(waits), rel=0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tpot", 1), r"A token takes at least [\d.]+ ms.*tensor 8.*Raise --tpot"),
        (("--ttft", 100, "--input-len", "32K"), r"first token takes at least.*in prefill.*Raise --ttft"),
        (("--request-rate", 500, "--max-devices", 8), r"takes \d+ devices .*--max-devices is 8"),
        (
            ("--request-rate", 1, "--kv-cache-memory-bytes", "1K"),
            r"No worker .* holds .* larger --kv-cache-memory-bytes",
        ),
    ],
)
def test_an_impossible_target_says_why_and_writes_nothing(large, tmp_path, flags, cause):
    result = run("plan", large, "--hardware", "h100", *flags, "--helm-values", tmp_path / "values.yaml")
    assert result.exit_code == 1 and re.search(cause, " ".join(result.stdout.split()))
    assert not (tmp_path / "values.yaml").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--request-rate", "nan"), "--request-rate"),
        (("--ttft", "0"), "--ttft"),
        (("--input-len", "1M"), "at most 131,072 fit"),
        (("--images", "1"), "takes no images"),
        (("--image-size", "big"), "800x600"),
        (("--cache-seconds", "5"), "--prefix-len"),
        (("--hf-overrides", '{"vocab_size": 1000000000000}'), "embed_tokens.* no side may be longer"),
        (("--hf-overrides", '{"num_hidden_layers": 80000000}'), "at most 4096"),
        (("--threads", "2"), "for this machine"),
        (("--hardware", "tpu"), "ascend-a2, ascend-a3"),
        (("--helm-values", "/nowhere/values.yaml"), "Cannot write"),
    ],
)
def test_bad_flags_are_refused(large, flags, cause):
    with pytest.raises(SetupError, match=cause):
        run("plan", large, "--hardware", "h100", *flags)


def test_an_image_size_that_the_model_refuses_is_an_error(checkpoint):
    with pytest.raises(SetupError, match=r"--image-size .* 200 times"):
        run("plan", checkpoint("qwen3_5"), "--hardware", "h100", "--images", 1, "--image-size", "8192x1")


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"memory_gib": 0}, {"memory_gb": 1}, {"tera_operations": "{w8a8 = 1}"}]
)
def test_a_bad_profile_is_refused_by_its_key(tmp_path, change):
    with pytest.raises(SetupError, match=f"`{next(iter(change))}`"):
        load_hardware(str(profile(tmp_path, **change)), Settings())


@pytest.mark.parametrize("name", profile_names())
def test_each_figure_of_a_shipped_profile_has_a_source(name):
    shipped = load_hardware(name, Settings())
    figures = shipped.model_fields_set - {"version", "name", "device", "sources"}
    assert figures <= set(re.findall(r"\w+", " ".join(shipped.sources)))
    assert name in run("plan", "--help").stdout


def test_this_machine_is_measured_once(checkpoint, tmp_path, monkeypatch):
    measured, _ = hardware._measure(1)
    assert measured.tera_operations.keys() >= {"float", "w8a8", "attention"} and measured.runtime_gib > 0.1
    assert measured.token_microseconds != Hardware.model_fields["token_microseconds"].default
    disturbances = [0.9, 0.0, 0.0, 0.0]
    monkeypatch.setattr(hardware, "_measure", lambda threads: (measured, disturbances.pop(0)))

    def left_after(*flags):
        plan = as_json("plan", checkpoint("llama"), "--cache-dir", tmp_path, *flags)
        assert Hardware(**plan["hardware"]) == measured and plan["alone"]["memory"]
        assert any(measured.sources["rates"] in note and "--remeasure" in note for note in plan["notes"])
        return len(disturbances)

    assert [left_after(), left_after(), left_after(), left_after("--remeasure")] == [3, 2, 2, 1]
    (kept,) = tmp_path.glob("hardware/*")
    kept.write_text(kept.read_text().replace('"version": 1', '"version": 0'))
    assert left_after() == 0
