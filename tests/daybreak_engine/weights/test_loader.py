"""Tests loading sound and faulty checkpoints, and what a model's fingerprint depends on."""

import json
import platform
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from daybreak_core.architectures.registry import load_image_processor, open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from testkit.engine import all_logits, make_runner, random_tokens

NORM = "model.norm.weight"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def test_sharding_and_path_change_neither_the_fingerprint_nor_the_logits(checkpoint, folder):
    shard(folder)
    whole, sharded = make_runner(checkpoint("llama")), make_runner(folder)
    assert whole.fingerprint == sharded.fingerprint
    assert torch.equal(all_logits(whole, random_tokens(9)), all_logits(sharded, random_tokens(9)))


def test_whatever_changes_the_state_changes_the_fingerprint(folder):
    options = [{}, {"quantization": "w4a8"}, {"dtype": "float16"}, {"hf_overrides": {"rope_theta": 1e4}}]
    fingerprints = [make_runner(folder, **each).fingerprint for each in options]
    assert make_runner(folder, quantization="w8a8", backend="reference").fingerprint == fingerprints[0]
    edit_tensors(folder, lambda tensors: tensors[NORM][0].add_(1))
    assert len({*fingerprints, make_runner(folder).fingerprint}) == len(options) + 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NORM), f"lacks {NORM}"),
        (lambda t: t.update(stray=torch.ones(1)), "nothing uses: stray"),
        (lambda t: t.update({NORM: torch.ones(7)}), r"model.norm.weight is \[7\], not \[128\]"),
        (lambda t: t.update({NORM: t[NORM].to(torch.int8)}), f"{NORM} is I8"),
        (lambda t: t[NORM][3].fill_(torch.nan), f"{NORM} .* holds NaN"),
    ],
)
def test_a_faulty_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(SetupError, match=message):
        make_runner(folder)
    assert not list((folder.parent / "cache").rglob("*.partial"))


@pytest.mark.parametrize("kept", [0, 5, 0.5, -1])
def test_a_cut_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept) if kept == 0.5 else kept])
    with pytest.raises(SetupError, match=r"model\.safetensors is cut short"):
        make_runner(folder)


def test_a_missing_shard_is_named(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(SetupError, match=r"part-1\.safetensors"):
        make_runner(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"model_type": "mamba"}}, "family 'mamba'.*granitemoe"),
        ({"hf_overrides": {"hidden_act": "relu"}}, '`hidden_act` = "relu"'),
        ({"hf_overrides": {"hidden_size": "wide"}}, "`hidden_size`.*type int"),
        ({"hf_overrides": {"head_dim": 21}}, "`head_dim`.*multiple of 2"),
        ({"hf_overrides": {"rope_scaling": {"rope_type": "dynamic"}}}, "`rope_scaling.rope_type`"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
        ({"hf_overrides": {"rope_thetaa": 5}}, "`rope_thetaa`.*no effect.*`rope_theta`"),
        ({"kv_cache_memory_bytes": 1 << 50}, "--kv-cache-memory-bytes.*memory"),
        ({"instruction_set": "neon" if platform.machine() == "x86_64" else "avx2"}, "runs only .*portable"),
        ({"max_model_len": 5000}, "only 4096 positions"),
        ({"kv_cache_memory_bytes": 100}, "at least 16384"),
        ({"device": "npu"}, r"torch_npu is not installed.*\[ascend\]"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, options, message):
    with pytest.raises(SetupError, match=message):
        make_runner(folder, **options)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("idefics3", {"rope_theta": 5}, "Did you mean `text_config.rope_theta`"),
        ("qwen2", {"use_sliding_window": True}, "`use_sliding_window`"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "`layer_types`"),
        ("qwen3_moe", {"mlp_only_layers": [9]}, "`mlp_only_layers`.*9 is no layer"),
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "`linear_value_head_dim`.*only 32"),
        ("qwen3_5_text", {"linear_num_value_heads": 6}, "`linear_num_value_heads`.*multiple of 4"),
        ("qwen3_5_text", {"attn_output_gate": False}, "`attn_output_gate`"),
        ("qwen3_5_text", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved`"),
        ("qwen3_5_text", {"rope_parameters": {"mrope_section": [4, 4]}}, "mrope_section`.*3 numbers"),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 2}}, "whole pairs of the 64"),
        ("qwen3_5_text", {"partial_rotary_factor": 0.5}, "partial_rotary_factor`.*elsewhere it is 0.5"),
        ("qwen3_5_moe", {"vision_config": {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes`"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "`scoring_func`"),
        ("deepseek_v3", {"n_group": 5}, "`n_group`.*equal groups"),
        ("deepseek_v3", {"num_experts_per_tok": 9}, "only 8 experts"),
        ("deepseek_v32", {"q_lora_rank": None}, "`q_lora_rank`"),
        ("kimi_linear", {"mla_use_nope": False}, "`mla_use_nope`"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [1]}}, "`linear_attn_config.full_attn_layers`"),
        (
            "kimi_k31",
            {"text_config": {"dsa_config": {"index_topk_freq": 2}}},
            "`text_config.dsa_config.index_topk_freq`",
        ),
        ("kimi_k31", {"text_config": {"dsa_config": {"dsa_layers": [1]}}}, "dsa_layers`.*1 is no layer"),
        ("kimi_k31", {"vision_config": {"merge_type": "mean"}}, "`vision_config.merge_type`"),
        ("glm5_next", {"text_config": {"index_kpool": 3}}, "`text_config.index_kpool`"),
        ("glm5_next", {"text_config": {"indexer_types": ["shared"] * 9}}, "needs a full one before"),
    ],
)
def test_a_familys_unimplemented_values_are_refused_by_name(checkpoint, family, overrides, message):
    with pytest.raises(SetupError, match=message):
        make_runner(checkpoint(family), hf_overrides=overrides)


def test_the_multi_token_prediction_layer_is_ignored(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.4.enorm.weight": torch.ones(128)}))
    tokens = random_tokens(5)
    assert torch.equal(
        all_logits(make_runner(folder), tokens), all_logits(make_runner(checkpoint("deepseek_v3")), tokens)
    )


def test_qwen_without_its_vision_encoder_gives_the_same_text(checkpoint):
    folder, overrides, tokens = checkpoint("qwen3_5_moe"), {"language_model_only": True}, random_tokens(40)
    assert load_image_processor(open_model(Settings(model=str(folder), hf_overrides=overrides))) is None
    runners = make_runner(folder), make_runner(folder, hf_overrides=overrides)
    assert torch.equal(*(all_logits(runner, tokens) for runner in runners))


def test_an_indexer_that_keeps_everything_turns_k31_into_k3(checkpoint):
    tokens, everything = random_tokens(200), {"text_config": {"dsa_config": {"index_topk": 256}}}
    sparse, dense = (
        make_runner(checkpoint("kimi_k31"), hf_overrides=everything),
        make_runner(checkpoint("kimi_k3")),
    )
    assert torch.equal(all_logits(sparse, tokens), all_logits(dense, tokens))
