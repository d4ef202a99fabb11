"""Checks that Daybreak honours or rejects every setting in a model's files that affects transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.errors import SetupError
from daybreak_core.hub.bundle import read_bundle, unpack_bundle
from daybreak_core.settings import Settings
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from testkit.golden import golden_image
from tests.daybreak_core.architectures.config_sweep import ABSENT, Sweep, changed, other_values

IN_TRANSFORMERS = [family for family in FAMILIES if family not in ("kimi_k3", "kimi_k31")]
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = [(("rope_scaling",), {"rope_type": "yarn", **TRAINED})]
LLAMA3 = [
    (
        ("rope_parameters",),
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    )
]


@pytest.fixture(autouse=True)
def quiet_transformers():
    """Silence transformers, which warns at length about nearly every config here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    yield
    transformers.logging.set_verbosity(level)


@pytest.fixture
def edited(checkpoint, tmp_path):
    def make(family, changes, file="config.json"):
        folder = shutil.copytree(checkpoint(family), tmp_path / "model", dirs_exist_ok=True)
        values = json.loads((folder / file).read_text())
        paths = [(tuple(key.split(".")), value) for key, value in changes.items()]
        (folder / file).write_text(json.dumps(changed(values, paths)))
        return Settings(model=str(folder))

    return make


def test_no_key_that_llama_ignores_changes_transformers_result(checkpoint, tmp_path):
    assert Sweep(checkpoint("llama"), tmp_path / "model").faults(quick=True) == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "base"), [*((family, []) for family in IN_TRANSFORMERS), ("qwen3", YARN), ("llama", LLAMA3)]
)
def test_every_key_that_transformers_reads_is_honoured_or_refused(checkpoint, tmp_path, family, base):
    assert Sweep(checkpoint(family), tmp_path / "model", base).faults() == []


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_refuses_attention_that_is_not_causal(checkpoint, edited, family):
    is_nested = "text_config" in json.loads((checkpoint(family) / "config.json").read_text())
    for key in ["is_causal", "text_config.is_causal"][: 1 + is_nested]:
        with pytest.raises(SetupError, match=f"`{key}` = false.*causal"):
            open_model(edited(family, {key: False}))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_sliding_window_is_refused_unless_it_spans_the_context(edited, monkeypatch, family):
    monkeypatch.setitem(FAMILIES, "mistral", FAMILIES["llama"])
    yarn = {"rope_type": "yarn", **TRAINED}
    settings = edited("llama", {"model_type": family, "sliding_window": 64, "rope_scaling": yarn})
    for length in (None, 65):
        with pytest.raises(SetupError, match=r"`sliding_window` = 64.*--max-model-len 64"):
            open_model(replace(settings, max_model_len=length))
    assert [open_model(replace(settings, max_model_len=n)).max_model_len for n in (32, 64)] == [32, 64]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("neutral", [None, 1])
def test_an_override_turns_a_generation_key_off_for_worker_and_gateway(edited, tmp_path, file, neutral):
    settings = edited("llama", {"num_beams": 4}, file)
    if file == "config.json":
        (tmp_path / "model/generation_config.json").unlink()
    with pytest.raises(SetupError, match=f"^{file} has .*--hf-overrides '{{.num_beams.: null}}'"):
        open_model(settings)
    with pytest.raises(SetupError, match=r"^--hf-overrides has `num_beams` = 2"):
        open_model(replace(settings, hf_overrides={"num_beams": 2}))
    settings = replace(settings, hf_overrides={"num_beams": neutral})
    bundle = read_bundle(settings, open_model(settings))
    model = open_model(unpack_bundle(bundle, tmp_path / "gateway", settings))
    assert read_generation_defaults(model, load_tokenizer(model)).end_token_ids


def test_qwens_window_counts_only_when_it_is_switched_on(edited):
    assert open_model(edited("qwen2", {"sliding_window": 64})).max_model_len == 4096
    with pytest.raises(SetupError, match="use_sliding_window"):
        open_model(edited("qwen2", {"sliding_window": 64, "use_sliding_window": True}))


def test_every_generation_key_that_changes_a_reply_is_honoured_or_refused(edited):
    """A key changes replies if it makes `generate` process the logits or search in another way."""
    honoured = {"do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
    # These leave every finite probability as it is.
    harmless = {"renormalize_logits", "remove_invalid_values"}
    network = transformers.AutoModelForCausalLM.from_pretrained(edited("llama", {}).model)

    def method(values):
        config, prompt = transformers.GenerationConfig(), torch.tensor([[1, 2]])
        vars(config).update(values, eos_token_id=3)
        network._prepare_special_tokens(config, device="cpu")
        steps = network._get_logits_processor(config, 2, prompt, device="cpu", model_kwargs={})
        mode = config.get_generation_mode().value.replace("assisted_generation", "sample")
        return mode, [type(step) for step in steps]

    base = {"do_sample": True, "num_beams": 1, "max_length": 20}
    usual, effective = method(base), set()
    for key in vars(transformers.GenerationConfig()).keys() - honoured - harmless:
        for value in (2, 0.5, [5], [[5]], [[[5], 1.0]], [2, 1.5]):
            try:
                if method(base | {key: value}) == usual:
                    continue
            except Exception:  # The value is not of this key's type.
                continue
            effective.add(key)
            with pytest.raises(SetupError, match=f"`{key}`"):
                open_model(edited("llama", base | {key: value}, "generation_config.json"))
    assert effective >= {"suppress_tokens", "bad_words_ids", "no_repeat_ngram_size", "typical_p", "num_beams"}


def test_transformers_own_generation_defaults_are_accepted(edited):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    open_model(edited("llama", defaults | {"do_sample": True}, "generation_config.json"))


def test_without_a_generation_config_its_keys_come_from_the_models_config(edited, tmp_path):
    settings = edited("llama", {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.2})
    (tmp_path / "model/generation_config.json").unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(settings.model).generation_config
    ours = read_generation_defaults(model := open_model(settings), load_tokenizer(model)).sampling
    assert ours == {"temperature": theirs.temperature, "repetition_penalty": theirs.repetition_penalty}


@pytest.mark.parametrize(
    ("family", "name"), [("idefics3", "Idefics3"), ("qwen3_5", "Qwen2VL"), ("glm5_next", "Glm5Next")]
)
def test_every_image_setting_is_honoured_or_refused(edited, tmp_path, family, name):
    """Compare pixels as sorted values, because the two layouts differ. Other tests check the order."""
    kind, file = getattr(transformers, f"{name}ImageProcessorPil"), "preprocessor_config.json"
    settings, image = edited(family, {}), golden_image().convert("RGB")
    path = tmp_path / "model" / file
    stored, model = json.loads(path.read_text()), open_model(settings)
    values = dict.fromkeys(kind.valid_kwargs.__annotations__) | kind.from_pretrained(path.parent).to_dict()
    sizes = [{"height": 28, "width": 28}, {"longest_edge": 64}]
    changes = [
        [((key,), other)]
        for key, value in values.items()
        for other in [*other_values(key, value, 0), *(sizes if "size" in key else []), None, ABSENT]
    ]
    changes += [
        [((f"do_{step}",), True), ((key,), sizes[0])]
        for step, key in [("center_crop", "crop_size"), ("pad", "pad_size")]
    ]
    faults = []
    for change in [[], *changes]:
        path.write_text(json.dumps(changed(stored, change)))
        try:
            ours = np.sort(load_image_processor(model).pixels(image, "auto"), axis=None)
        except SetupError:
            assert change
            continue
        try:
            processor = kind.from_pretrained(path.parent)
            theirs = np.sort(processor(image)["pixel_values"], axis=None)
        except Exception:
            assert change
            continue
        if family != "idefics3" and processor.patch_size != model.architecture.vision.patch_size:
            continue  # transformers' model would fail on these patches.
        theirs = theirs[:: 1 if family == "idefics3" else 2]  # transformers repeats the image along time.
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-5):
            faults.append(change)
    assert faults == []
