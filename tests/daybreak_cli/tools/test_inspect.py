"""Checks what `daybreak inspect` reports for supported, unknown and damaged models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.errors import SetupError
from daybreak_engine.layers.basic import LmHead
from testkit.engine import make_runner
from tests.daybreak_cli.tools.plan.configs import write_kimi_k31
from tests.daybreak_cli.tools.plan.helpers import as_json, run
from tests.daybreak_core.hub.test_object_store import (
    URL,
    files,  # noqa: F401
    store,  # noqa: F401
)
from tests.daybreak_core.hub.test_source import (
    NAME,
    HubHandler,
    folder,  # noqa: F401
    hub,  # noqa: F401
)
from tests.quant.formats import convert, edit_json
from tests.quant.test_formats import FORMATS


@pytest.fixture
def edited(checkpoint, tmp_path):
    """Return a function that copies a family's checkpoint, with changes to its config and tensors."""

    def make(family, config=None, tensors=None):
        copy = shutil.copytree(checkpoint(family), tmp_path / "model")
        edit_json(copy / "config.json", lambda values: values.update(config or {}))
        if tensors:
            save_file(tensors(load_file(copy / "model.safetensors")), copy / "model.safetensors")
        return copy

    return make


def coverage_of(found, backend):
    return {each["name"]: each["backends"][backend] for each in found["operators"]}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_servable_with_the_parameters_that_it_stores(checkpoint, family):
    found = as_json("inspect", checkpoint(family))
    stored = [x for path in checkpoint(family).glob("*.safetensors") for x in load_file(path).values()]
    assert (found["servable"], found["problems"], found["stored_tensors"]) == (True, [], len(stored))
    counted = found["parameters"]["total"] + found["unused_parameters"]
    assert counted == pytest.approx(sum(x.numel() for x in stored), rel=1e-4)  # Kimi pads a vector.
    assert bool(found["unused_parameters"]) == any("not loaded" in note for note in found["notes"])
    numbers = sorted(number for kind in found["layers"] for number in kind["layers"])
    assert numbers == list(range(len(numbers))) and all(
        len(kind["sublayers"]) == 2 for kind in found["layers"]
    )
    assert ("full_attention" in coverage_of(found, "cpu")) == bool(FAMILIES[family].images)


def test_kimi_k31_at_its_published_sizes(tmp_path):
    found = as_json("inspect", write_kimi_k31(tmp_path))
    assert found["parameters"]["total"] == pytest.approx(2.8e12, rel=0.01)
    assert found["parameters"]["active"] == pytest.approx(104e9, rel=0.01)
    assert [len(kind["layers"]) for kind in found["layers"]] == [1, 68, 24]
    assert found["layers"][2]["layers"] == [*range(3, 92, 4), 92]
    ascend = coverage_of(found, "ascend")
    assert ascend["glu"] == {"kind": "reference", "note": "situ", "slow": True}
    assert ascend["latent_attention"]["kind"] == ascend["indexer_topk"]["kind"] == "fused"
    assert "only the config" in found["notes"][0]
    assert "Each of 24 layers: 3, 7, 11, ..., 91-92" in run("inspect", tmp_path).stdout


def test_ascends_limits_follow_shapes_and_flags(checkpoint):
    assert (
        coverage_of(as_json("inspect", checkpoint("kimi_k31")), "ascend")["latent_attention"]["note"]
        == "rank 256"
    )
    for flags, cause in [(("--dtype", "float32"), "float32"), (("--kv-cache-dtype", "int8"), "int8")]:
        found = as_json("inspect", checkpoint("llama"), *flags)
        assert cause in coverage_of(found, "ascend")["paged_attention"]["note"]
        assert coverage_of(found, "triton")["paged_attention"]["kind"] == "fused"


def test_an_operator_that_no_backend_has_is_missing(checkpoint, monkeypatch):
    sample = LmHead.sample
    monkeypatch.setattr(
        LmHead, "sample", lambda self, x, *rest: sample(self, self.scope.ops.soft_cap(x, 30.0), *rest)
    )
    found = as_json("inspect", checkpoint("llama"), status=1)
    assert coverage_of(found, "cpu")["soft_cap"]["kind"] == "missing" and "soft_cap" in found["problems"][0]


@pytest.mark.parametrize("name", FORMATS)
def test_stored_formats_are_understood_from_their_headers(checkpoint, tmp_path, name):
    found = as_json("inspect", convert(checkpoint("qwen2"), tmp_path, FORMATS[name])[0])
    assert found["quantization"] and found["tensor_faults"] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_renamed_family_is_nearest_to_itself(edited, family):
    nearest = as_json("inspect", edited(family, {"model_type": "new"}), status=1)["nearest"]
    assert nearest["family"] == {"kimi_k31": "kimi_k3"}.get(family, family)  # These two share their code.
    assert nearest["tensors"] == []
    assert all(each["fault"] == "is not read" for each in nearest["keys"])


def test_an_unknown_family_shows_the_keys_and_tensors_that_differ(edited):
    def change(tensors):
        tensors["model.layers.1.extra_norm.weight"] = tensors.pop("model.layers.1.input_layernorm.weight")
        return {name.replace("model.", "lm.model.", 1): x for name, x in tensors.items()}

    config = {"model_type": "new", "hidden_act": "gelu", "soft_cap": 30, "intermediate_size": None}
    model = edited("qwen3", config, change)
    nearest = as_json("inspect", model, status=1)["nearest"]
    assert (nearest["family"], nearest["prefixes"]) == ("qwen3", ["lm.model.", "model."])
    keys = {each["key"]: each["fault"] for each in nearest["keys"]}
    assert (
        "silu" in keys["hidden_act"]
        and "absent" in keys["intermediate_size"]
        and "not read" in keys["soft_cap"]
    )
    tensors = {each["tensors"]: each["fault"] for each in nearest["tensors"]}
    assert tensors["model.layers.N.input_layernorm.weight"] == "lacks"
    assert "nothing uses" in tensors["model.layers.N.extra_norm.weight"]
    assert "soft_cap" in run("inspect", model).stdout


def test_a_text_model_is_found_inside_an_unknown_wrapper(checkpoint, tmp_path):
    text = json.loads((checkpoint("granitemoe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "[red]x", "text_config": text}))
    nearest = as_json("inspect", tmp_path, status=1)["nearest"]
    assert (nearest["family"], nearest["section"], nearest["tensors"]) == ("granitemoe", "text_config", None)
    assert "[red]x" in run("inspect", tmp_path).stdout


def test_the_defaults_that_transformers_writes_are_ignored(checkpoint, tmp_path):
    def nearest(more):
        text = json.loads((checkpoint("deepseek_v3") / "config.json").read_text()) | more
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "text_config": text}))
        return as_json("inspect", tmp_path, status=1)["nearest"]

    assert nearest({"num_beams": 1, "id2label": {"0": "LABEL_0"}, "length_penalty": 1.0}) == nearest({})


@pytest.mark.parametrize("model_type", ["llama", "new"])
def test_a_format_that_is_refused_is_not_called_float(edited, model_type):
    model = edited("llama", {"model_type": model_type, "quantization_config": {"quant_method": "modelopt"}})
    assert as_json("inspect", model, status=1)["quantization"] == "modelopt"


@pytest.mark.parametrize(
    "config", [{}, {"model_type": ["llama"]}, {"model_type": "llama", "hidden_size": "x"}]
)
def test_a_malformed_config_is_reported_as_a_problem(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert as_json("inspect", tmp_path, status=1)["problems"]


def test_a_known_family_lists_every_key_that_it_refuses(edited):
    found = as_json("inspect", edited("llama", {"hidden_act": "gelu", "rope_interleaved": True}), status=1)
    assert {"hidden_act", "rope_interleaved"} <= {each["key"] for each in found["nearest"]["keys"]}


def test_wrong_tensors_and_truncated_files_are_problems(edited):
    model = edited("llama", tensors=lambda tensors: tensors | {"model.norm.weight": torch.ones(3)})
    (fault,) = as_json("inspect", model, status=1)["tensor_faults"]
    assert fault["fault"] == "has wrong shapes" and "model.norm.weight is [3]" in fault["tensors"]
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    assert "cut short" in as_json("inspect", model, status=1)["problems"][0]


def test_only_the_header_is_fetched_from_the_hub(hub, monkeypatch):  # noqa: F811
    reply, weights, sent = HubHandler.reply, hub.files["model.safetensors"], []

    def ranged(self, status, body, headers=None):
        if body is weights:
            first, last = map(int, self.headers.get("range", f"=0-{len(body)}").partition("=")[2].split("-"))
            sent.append(body := body[first : last + 1])
        reply(self, status, body, headers)

    monkeypatch.setattr(HubHandler, "reply", ranged)
    assert as_json("inspect", NAME)["stored_tensors"] > 10
    assert 0 < sum(map(len, sent)) < len(weights) / 4


def test_only_the_header_is_fetched_from_an_object_store(store):  # noqa: F811
    assert as_json("inspect", URL)["stored_tensors"] > 10
    assert store.starts == [0, 8]


def write_stale_index(model):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def add_other_shards(model):
    write_stale_index(model)
    shutil.copy(model / "model.safetensors", model / "model-00001-of-00002.safetensors")


def edit(name, **values):
    return lambda model: edit_json(model / name, lambda stored: stored.update(values))


def write(name, text):
    return lambda model: (model / name).write_text(text)


REFUSED = {
    "modelopt": write("hf_quant_config.json", '{"quantization": {"quant_algo": "FP8"}}'),
    "reward": edit("config.json", architectures=["LlamaForSequenceClassification"]),
    "lacks model-00001": write_stale_index,
    "two checkpoints": add_other_shards,
    "no safetensors": lambda model: (model / "model.safetensors").rename(model / "pytorch_model.bin"),
    "lacks model.safetensors": lambda model: (model / "model.safetensors").rename(model / "a.safetensors"),
    "causal": edit("config.json", is_causal=False),
    "suppress_tokens": edit("generation_config.json", suppress_tokens=[5]),
    "PEFT adapter": write("adapter_config.json", "{}"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_inspect_plan_and_a_worker_refuse_the_same_models(edited, cause):
    REFUSED[cause](model := edited("llama"))
    found = as_json("inspect", model, status=1)
    assert not found["servable"] and cause in " ".join(found["problems"])
    with pytest.raises(SetupError, match=cause):
        run("plan", model, "--hardware", "h100")
    with pytest.raises(SetupError, match=cause):
        make_runner(model)


@pytest.mark.parametrize(
    ("family", "damage", "cause"),
    [
        ("llama", lambda model: (model / "tokenizer.json").unlink(), "tokenizer.json"),
        ("llama", write("chat_template.jinja", "{% if %}"), "template"),
        ("llama", edit("generation_config.json", temperature="hot"), "temperature"),
        ("llama", edit("generation_config.json", top_p=7), "top_p"),
        ("qwen3_5", edit("preprocessor_config.json", do_resize=False), "do_resize"),
    ],
)
def test_inspect_finds_what_a_gateway_would_refuse(edited, family, damage, cause):
    damage(model := edited(family))
    assert cause in " ".join(as_json("inspect", model, status=1)["problems"])


def test_a_config_without_weights_is_not_said_to_be_servable(edited):
    ((model := edited("llama")) / "model.safetensors").unlink()
    result = run("inspect", model)
    assert (
        result.exit_code == 0 and "supports this config" in result.stdout and "can serve" not in result.stdout
    )
    assert as_json("inspect", model)["servable"] is None
