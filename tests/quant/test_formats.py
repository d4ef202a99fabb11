"""A quantized checkpoint runs as stored, or logs why it is converted, or is refused with the cause."""

import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.backends import Backend
from quant.formats.stated import stated_format
from testkit.engine import all_logits, make_runner, random_tokens
from testkit.parallel import settings_for
from tests.daybreak_engine.distributed.test_sharding import logits_of, on_ranks
from tests.daybreak_engine.weights.test_loader import edit_tensors
from tests.quant.formats import PROJECTIONS, awq, compressed_tensors, convert, edit_json, fp8, gptq, modelslim

TOKENS = random_tokens(40)
EXACT = {"dtype": "float32", "threads": 1}
QUERIES = "model.layers.0.self_attn.q_proj"
WEIGHT_ONLY = {
    "W4A16": compressed_tensors(),
    "W4A16, zero points": compressed_tensors(symmetric=False, dtype=torch.float32),
    "W4A16, by row": compressed_tensors(group=None, dtype=torch.float16),
    "W4A16, rotated": compressed_tensors(rotation=64),
    "W8A16": compressed_tensors(8, None),
    "GPTQ": gptq(),
    "GPTQ, a short last group": gptq(group=128, symmetric=False),
    "GPTQ, reordered": gptq(symmetric=False, reordered=True),
    "GPTQ v2": gptq(symmetric=False, version="gptq_v2"),
    "GPTQ, 8 bits": gptq(8, None),
    "AWQ": awq(),
    "ModelSlim W8A16": modelslim("W8A16"),
}
EIGHT_BIT_INPUTS = {
    "W8A8": compressed_tensors(8, None, activations="dynamic"),
    "W8A8, rotated": compressed_tensors(8, None, activations="dynamic", rotation=32),
    "W8A8, static": compressed_tensors(8, None, activations=(0.05, 0)),
    "W8A8, shifted": compressed_tensors(8, None, activations=(0.05, 20)),
    "W4A8": compressed_tensors(activations="dynamic"),
    "ModelSlim W8A8": modelslim("W8A8"),
    "ModelSlim W8A8, float16": modelslim("W8A8", as_bits=True),
    **{f"ModelSlim {kind}": modelslim(kind) for kind in ("W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC")},
}
OTHERS = {
    "groups of 16": compressed_tensors(group=16),
    "8 bits in groups": gptq(8),
    "rotation of 16": compressed_tensors(rotation=16),
    "FP8": fp8(),
}
FORMATS = WEIGHT_ONLY | EIGHT_BIT_INPUTS | OTHERS


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    return cache(
        lambda name, family="qwen2": convert(checkpoint(family), tmp_path_factory.mktemp("f"), FORMATS[name])
    )


def logits(folder, **options):
    return all_logits(make_runner(folder, **EXACT | options), TOKENS)


def assert_twins(folder, twin, **options):
    torch.testing.assert_close(
        logits(folder, **options), logits(twin, quantization="none"), atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weights_run_as_stored_with_no_second_quantization(pair, name, backend, caplog):
    assert_twins(*pair(name), backend=backend)
    assert "as stored." not in caplog.text


@pytest.mark.parametrize("name", EIGHT_BIT_INPUTS)
def test_activations_are_quantized_as_the_checkpoint_says(pair, name, caplog):
    folder, twin = pair(name)
    cpu, exact = logits(folder), logits(twin, quantization="none")
    assert 1e-3 < (cpu - exact).norm() / exact.norm() < 0.08
    assert (cpu - logits(folder, backend="reference")).abs().median() < (cpu - exact).abs().median()
    assert "as stored." not in caplog.text


def test_a_static_scale_clips_as_stored(checkpoint, tmp_path):
    folder, twin = convert(checkpoint("llama"), tmp_path, modelslim("W8A8", static=(0.004, 100)))
    exact = logits(twin, quantization="none")
    assert (logits(folder, quantization="ascend") - exact).norm() > 0.3 * exact.norm()


@pytest.mark.parametrize("name", [*WEIGHT_ONLY, *EIGHT_BIT_INPUTS])
def test_the_bits_do_not_depend_on_the_chunks(pair, name):
    runner = make_runner(pair(name)[0], threads=2)
    whole = all_logits(runner, TOKENS)
    assert all(torch.equal(whole, all_logits(runner, TOKENS, size)) for size in (1, 7))


@pytest.mark.parametrize(
    ("name", "family", "cause"),
    [
        ("groups of 16", "qwen2", "groups of 16 are no multiple of 32"),
        ("8 bits in groups", "qwen2", "one scale for a row"),
        ("rotation of 16", "qwen2", "rotation in blocks of 16"),
        ("GPTQ, reordered", "qwen3_moe", "another format or column order"),
        ("AWQ", "deepseek_v3", "used transposed"),
    ],
)
def test_what_no_kernel_takes_is_expanded_and_announced(pair, name, family, cause, caplog):
    assert_twins(*pair(name, family))
    assert re.search(
        rf"model\.layers\..* do not run as stored. They are expanded to float, because .*{cause}", caplog.text
    )


def test_a_backend_says_what_it_does_in_place_of_an_extra(pair, monkeypatch, caplog):
    monkeypatch.setattr(Backend, "format_extras", ())
    assert_twins(*pair("AWQ"))
    assert torch.equal(logits(pair("W8A8, shifted")[0]), logits(pair("W8A8")[0]))
    assert "expanded to float, because this backend takes no zero points" in caplog.text
    assert "a scale for each token, because this backend takes no static" in caplog.text


def test_experts_with_static_scales_of_their_own_get_one_for_each_token(pair, tmp_path, caplog):
    folder = shutil.copytree(pair("W8A8, static", "qwen3_moe")[0], tmp_path / "model")
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.experts.3.up_proj.input_scale"].fill_(1e-4))
    exact = logits(pair("W8A8, static", "qwen3_moe")[1], quantization="none")
    assert (logits(folder) - exact).abs().median() < 0.05 * exact.std()
    assert "they share their input, but not its static scale" in caplog.text


def test_fp8_is_converted_as_its_float_twin_is(pair):
    folder, twin = pair("FP8", "deepseek_v32")
    assert_twins(folder, twin, quantization="none")
    assert torch.equal(logits(folder), logits(twin, quantization="w8a8"))


@pytest.mark.parametrize(
    ("name", "family", "kinds"),
    [
        ("AWQ", "qwen3_moe", "tp2"),  # Each rank has half of an expert's only group.
        ("GPTQ, a short last group", "qwen2", "tp4"),
        ("GPTQ, reordered", "qwen2", "tp2"),
        ("W4A16, rotated", "qwen2", "tp2 pp2"),
        ("W8A16", "qwen3_moe", "tp2 ep"),
    ],
)
def test_ranks_share_stored_weights(pair, name, family, kinds, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folder, twin = pair(name, family)
    (rows,) = on_ranks(settings_for(folder, kinds), lambda runner, _: logits_of(runner))
    torch.testing.assert_close(
        rows, logits_of(make_runner(twin, quantization="none", **EXACT)), atol=3e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe_text"])
def test_qwens_own_gptq_leaves_all_but_the_feed_forward_layers_in_float(checkpoint, tmp_path, family):
    left_out = [f"-:.*{part}.*" for part in ("attn", "shared_expert", "mtp", "visual")]
    rules = {pattern: {} for pattern in ("lm_head", "model.language_model.embed_tokens", *left_out)}
    write, config = gptq(group=128)
    config |= {"dynamic": rules, "modules_to_not_convert": []}
    matrices = r".*\.mlp\.(experts\.\d+\.)?\w+_proj\.weight"
    assert_twins(*convert(checkpoint(family), tmp_path, (write, config), matrices))

    config["dynamic"] = {"+:.*layers.0": {}} | rules  # The first that matches counts.
    stated = [stated_format(config, f"model.layers.{n}.self_attn.q_proj", 128, 16, True) for n in (0, 1)]
    assert (stated[0].bits, stated[1]) == (4, None)


def test_a_quantized_router_head_and_embedding_are_loaded(checkpoint, tmp_path):
    everything = rf"{PROJECTIONS}|.*(mlp\.gate|lm_head|embed_tokens)\.weight"
    folder, twin = convert(checkpoint("qwen3_moe"), tmp_path, compressed_tensors(8, None), everything)
    assert "model.layers.1.mlp.gate.weight_packed" in load_file(folder / "model.safetensors")
    assert_twins(folder, twin)


@pytest.mark.parametrize("family", ["qwen3_moe", "kimi_k3"])
def test_experts_may_be_fused(checkpoint, tmp_path, family):
    def fuse(tensors):
        names = ("w1", "w3", "w2") if family == "kimi_k3" else ("gate_proj", "up_proj", "down_proj")
        for prefix in {
            name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name
        }:
            count = sum(name.startswith(prefix) for name in tensors) // 3
            gate, up, down = (
                torch.stack([tensors.pop(f"{prefix}.{n}.{name}.weight") for n in range(count)])
                for name in names
            )
            tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}

    edit_tensors(folder := shutil.copytree(checkpoint(family), tmp_path / "model"), fuse)
    assert torch.equal(logits(folder), logits(checkpoint(family)))


def test_the_description_is_part_of_the_fingerprint(pair):
    folder, unturned = pair("W4A16, rotated")[0], {"quantization_config": {"transform_config": None}}
    assert make_runner(folder).fingerprint != make_runner(folder, hf_overrides=unturned).fingerprint
    assert not torch.equal(logits(folder), logits(folder, hf_overrides=unturned))


def scheme(**parts):
    return {"config_groups": {"group_0": parts}}


def transform(**parts):
    return {"transform_config": {"config_groups": {"v": parts}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("GPTQ", {"quant_method": "bitsandbytes"}, "by bitsandbytes, but"),
        ("GPTQ", {"bits": 3}, "bits` = 3"),
        ("GPTQ", {"checkpoint_format": "marlin"}, '"marlin"'),
        ("GPTQ", {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic`"),
        ("AWQ", {"version": "gemv"}, '"gemv"'),
        ("FP8", {"weight_block_size": [128]}, "a height and a width"),
        ("W4A16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("W4A16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("W4A16", {"moe_sparsity_config": {"strategy": "uniform"}}, "moe_sparsity_config"),
        ("W4A16", {"ignore": ["re:("]}, "valid pattern"),
        ("W4A16", scheme(weights={"dynamic": True}), "weights.dynamic"),
        ("FP8", {"kv_cache_scheme": "static"}, "kv_cache_scheme"),
        ("FP8", {"quant_algo": "MIXED_PRECISION"}, "by modelopt"),
        ("GPTQ", {"adapter": {"name": "lora", "rank": 32}}, "adapter`"),
        ("W4A16", scheme(weights={"num_bits": 2}), "group_0.weights.num_bits` = 2"),
        ("W4A16", scheme(targets=["re:("]), "valid pattern"),
        ("W8A8", scheme(input_activations={"strategy": "group"}), "input_activations.strategy"),
        ("W4A16, rotated", transform(type="random-hadamard"), "random-hadamard"),
        ("W4A16, rotated", transform(apply=[{"targets": [], "location": "k_cache"}]), "k_cache"),
    ],
)
def test_an_unsupported_option_is_refused_before_any_weight_is_read(pair, name, changes, message):
    with pytest.raises(SetupError, match=message):
        open_model(Settings(model=str(pair(name)[0]), hf_overrides={"quantization_config": changes}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERIES}.weight": "W4A4_DYNAMIC"}, "q_proj.weight` as W4A4_DYNAMIC"),
        ({"kv_cache_type": "C8"}, "C8"),
        ({"metadata": {"quarot": {"heads_rotation": {}}}}, "online QuaRot"),
    ],
)
def test_an_unsupported_modelslim_kind_is_refused(pair, tmp_path, changes, message):
    folder = shutil.copytree(pair("ModelSlim W8A8")[0], tmp_path / "model")
    edit_json(folder / "quant_model_description.json", lambda values: values.update(changes))
    with pytest.raises(SetupError, match=message):
        open_model(Settings(model=str(folder)))


@pytest.mark.parametrize(
    "name", ["quantize_config.json", "quant_config.json", "compression_config", "quantization"]
)
def test_a_description_outside_quantization_config_is_refused(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    if name.endswith(".json"):
        (folder / name).write_text('{"bits": 4}')
    else:
        edit_json(folder / "config.json", lambda config: config.update({name: {"bits": 4}}))
    with pytest.raises(SetupError, match=f"stored quantized by .*{name}"):
        open_model(Settings(model=str(folder)))


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"ignore": ["re:.*q_proj"]}, {}, "q_proj .* but `ignore` says"),
        (transform(apply=[{"targets": ["re:text.*"], "location": "input"}]), {}, "matches no stored"),
        (transform(apply=[{"targets": [QUERIES, "layers.0.k"], "location": "input"}]), {}, "to layers.0.k,"),
        ({}, {f"{QUERIES}.v_input.weight": torch.eye(64)}, "is not the Hadamard matrix"),
        ({}, {f"{QUERIES}.weight_zero_point": torch.ones(128, 2, dtype=torch.int8)}, "has zero points"),
    ],
)
def test_tensors_that_contradict_their_description_are_refused(pair, tmp_path, changes, tensors, message):
    folder = shutil.copytree(pair("W4A16, rotated")[0], tmp_path / "model")
    edit_tensors(folder, lambda stored: stored.update(tensors))
    with pytest.raises(SetupError, match=message):
        make_runner(folder, hf_overrides={"quantization_config": changes})


def test_of_two_schemes_for_a_matrix_the_later_one_holds(pair):
    folder, twin = pair("W4A16")
    [right] = FORMATS["W4A16"][1]["config_groups"].values()
    groups = {"group_0": right | {"input_activations": {"dynamic": True}}, "group_1": right}
    assert_twins(folder, twin, hf_overrides={"quantization_config": {"config_groups": groups}})


def test_ascend_names_only_modelslim_checkpoints(checkpoint):
    with pytest.raises(SetupError, match="ascend is for ModelSlim"):
        open_model(Settings(model=str(checkpoint("llama")), quantization="ascend"))


def test_a_norms_bias_is_dropped_if_zero_and_else_refused_by_its_cause(pair, tmp_path):
    original = pair("ModelSlim W8A8")[0]
    folder, file = shutil.copytree(original, tmp_path / "model"), "quant_model_weights.safetensors"
    save_file(load_file(original / file) | {"model.norm.bias": torch.zeros(128)}, folder / file)
    assert torch.equal(logits(folder), logits(original))
    save_file(load_file(original / file) | {"model.norm.bias": torch.ones(128)}, folder / file)
    with pytest.raises(SetupError, match="asymmetric smoothing"):
        make_runner(folder)


def test_converted_weights_are_packed_again_for_another_dtype(pair):
    wide, narrow = (
        all_logits(make_runner(pair("FP8")[0], quantization="none", hf_overrides={"dtype": dtype}), TOKENS)
        for dtype in ("float32", "bfloat16")
    )
    assert not torch.equal(wide, narrow)


def test_a_sharded_quarot_export_is_loaded(pair, tmp_path):
    original = pair("ModelSlim W8A8_DYNAMIC")[0]
    folder = shutil.copytree(original, tmp_path / "model")
    files = dict.fromkeys(load_file(folder / "quant_model_weights.safetensors"), "first.safetensors")
    (folder / "quant_model_weights.safetensors").rename(folder / "first.safetensors")
    save_file({"rot.weight": torch.eye(128)}, folder / "second.safetensors")
    (index := folder / "quant_model_weights.safetensors.index.json").write_text("{}")
    edit_json(index, lambda values: values.update(weight_map=files | {"rot.weight": "second.safetensors"}))
    assert torch.equal(logits(folder), logits(original))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("GPTQ", lambda t: t.pop(f"{QUERIES}.qzeros"), "q_proj.qzeros .* is missing"),
        (
            "GPTQ",
            lambda t: t.pop(f"{QUERIES}.qweight"),
            "lacks .*q_proj.weight; .* nothing uses: .*q_proj.g_idx",
        ),
        ("GPTQ", lambda t: t[f"{QUERIES}.g_idx"].zero_(), "does not make groups of 64"),
        ("GPTQ", lambda t: t[f"{QUERIES}.qzeros"].zero_(), "although `sym` is true"),
        ("GPTQ", lambda t: t["model.layers.0.mlp.up_proj.bias"].add_(1), "nothing uses: .*up_proj.bias"),
        ("AWQ", lambda t: t[f"{QUERIES}.scales"].fill_(torch.inf), "q_proj.scales .* infinity"),
        (
            "W4A16",
            lambda t: t.update({f"{QUERIES}.weight_scale": torch.ones(128, 3)}),
            r"\[128, 3\], not \[128, 2\]",
        ),
        ("W8A8", lambda t: t.update({f"{QUERIES}.weight": torch.ones(128, 128)}), "is F32, not I8"),
        ("W8A8, static", lambda t: t[f"{QUERIES}.input_scale"].zero_(), "input_scale .* is 0.0"),
        ("FP8", lambda t: t.pop(f"{QUERIES}.weight_scale_inv"), "q_proj.weight is F8_E4M3"),
    ],
)
def test_a_faulty_tensor_is_named(pair, tmp_path, name, edit, message):
    edit_tensors(folder := shutil.copytree(pair(name)[0], tmp_path / "model"), edit)
    with pytest.raises(SetupError, match=message):
        make_runner(folder)
