"""Tests the `daybreak verify` command: golden files, damaged checkpoints, reports and bad input."""

import hashlib
import json
import shutil
import signal
from html.parser import HTMLParser

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_cli.tools.verify.model.weights import check_weights
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_core.architectures.registry import FAMILIES
from daybreak_core.errors import SetupError
from daybreak_core.hub.source import weight_files
from quant.checkpoint import Checkpoint
from tests.daybreak_cli.tools.verify.conftest import findings, verify
from tests.manifests import write_manifest
from tests.quant import formats

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    variables = {"DAYBREAK_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *words: CliRunner().invoke(
        app, ["verify", *map(str, words)], env=variables, catch_exceptions=False
    )
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def saved(run, checkpoint, tmp_path_factory):
    """Return the path of a golden file that the command saved for the tiny Llama."""
    path = tmp_path_factory.mktemp("golden") / "llama.safetensors"
    result = run(checkpoint("llama"), "--save-golden", path, "--tokens", 60)
    assert result.exit_code == 0 and "By layer" in result.stdout and "Passed" in result.stdout
    return path


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "model")


def rewrite(path, change, **metadata):
    """Apply `change` to the tensors of a safetensors file, and update its metadata."""
    with safe_open(path, "pt") as file:
        metadata = (file.metadata() or {}) | metadata
    change(tensors := {name: x.clone() for name, x in load_file(path).items()})
    save_file(tensors, path, metadata)


def damage(folder, change):
    rewrite(folder / "model.safetensors", lambda tensors: change(tensors[UP]))


def test_a_saved_golden_file_passes_its_model_with_a_profile(run, saved, checkpoint):
    result = run(checkpoint("llama"), "--golden", saved, "--json", "--profile", "--quantization", "w4a16")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["facts"]["quantization"]) == (0, True, "w4a16")
    prefill, decode = report["stages"][-1]["tables"]
    assert ["model.layers.*.self_attn.q_proj (+2)", "linear", 2] in [row[:3] for row in decode["rows"]]
    assert sum(row[4] for row in prefill["rows"]) == pytest.approx(100)


def test_a_golden_file_names_the_damaged_tensor_and_its_layer(run, saved, copy, tmp_path):
    damage(copy, lambda weight: weight.copy_(weight.flip(0)))
    result = run(copy, "--golden", saved, "--json", "--release", "--report", tmp_path / "report.html")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and UP in report["conclusion"] and "Split mesh" in report["not_run"]
    assert [(each["layer"], each["point"]) for each in report["divergences"]] == [
        (1, UP.replace("weight", "output"))
    ]


def test_a_golden_file_shows_a_wrong_config(run, saved, checkpoint):
    result = run(checkpoint("llama"), "--golden", saved, "--hf-overrides", '{"rope_theta": 500.0}')
    assert (
        result.exit_code == 1
        and "text layer 0, rotary_cos_sin > apply_rotary_emb > paged_attention" in result.stdout
    )


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda weight: weight[3, 3].fill_(torch.nan), "NaN or infinity"),
        (lambda weight: weight[3, 3].fill_(1e20), "reaches"),
        (lambda weight: weight.view(-1)[777:][: 4096 // weight.itemsize].zero_(), "a run of zeros"),
    ],
)
def test_implausible_values_fail_with_no_reference(copy, change, finding):
    damage(copy, change)
    assert finding in (fault := findings(verify(copy), "FAIL")["values"]) and UP in fault


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("lm_head.weight", torch.Tensor.zero_),
        ("embed_tokens.weight", lambda weight: weight[len(weight) // 2 :].zero_()),
        ("layers.1.input_layernorm.weight", torch.Tensor.zero_),
        ("layers.1.block_sparse_moe.experts.3.w1.weight_packed", torch.Tensor.zero_),
        ("layers.1.self_attn.o_proj.weight", lambda weight: weight.mul_(100)),
        ("blocks.1.wo.weight", lambda weight: weight.mul_(100)),
    ],
)
def test_the_release_gate_fails_on_gross_damage_with_no_golden_file(run, checkpoint, tmp_path, name, change):
    copy = shutil.copytree(checkpoint("kimi_k31", mxfp4=True), tmp_path / "model")
    rewrite(copy / "model.safetensors", lambda all: [change(x) for n, x in all.items() if n.endswith(name)])
    result = run(copy, "--release", "--report", tmp_path / "report.html", "--json")
    assert result.exit_code == 1 and name in json.loads(result.stdout)["conclusion"]


@pytest.mark.parametrize("family", FAMILIES)
def test_intact_weights_without_checksums_are_plausible_but_unverified(checkpoint, family):
    check_weights(stage := VerifyStage("weights"), Checkpoint(weight_files(checkpoint(family))), {})
    assert [check.verdict for check in stage.checks] == ["skip", "ok"], stage.checks


def test_a_manifest_excuses_implausible_values_and_detects_one_changed_value(copy):
    damage(copy, lambda weight: weight[:64].zero_())
    write_manifest(copy)
    assert verify(copy).passed
    damage(copy, lambda weight: weight[70, 0].neg_())
    assert "is damaged" in verify(copy).conclusion


@pytest.mark.parametrize("is_cached", [True, False])
def test_the_hubs_checksum_detects_one_changed_value(copy, is_cached):
    path = copy / "model.safetensors"
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    damage(copy, lambda weight: weight[0, 0].neg_())
    if is_cached:
        (copy.parent / "blobs").mkdir()
        path.symlink_to(path.rename(copy.parent / "blobs" / digest))
    else:
        (notes := copy / ".cache/huggingface/download").mkdir(parents=True)
        (notes / "model.safetensors.metadata").write_text(f"{'0' * 40}\n{digest}\n1.5\n")
    assert "checksums" in findings(verify(copy), "FAIL")


def test_a_file_that_is_cut_short_and_a_high_perplexity_fail(run, saved, copy):
    result = run(copy, "--golden", saved, "--max-perplexity", 50)
    assert result.exit_code == 1 and "FAILED at logits (perplexity)" in result.stdout
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:-9])
    result = run(copy)
    assert result.exit_code == 1 and "cut short" in result.stdout and "Not run: reference" in result.stdout


def test_a_family_that_transformers_lacks_is_compared_with_the_reference_backend(
    run, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "daybreak_cli.tools.verify.model.transformers_reference.is_implemented", lambda model: False
    )
    for flag in ("--save-golden", "--golden"):
        result = run(checkpoint("llama"), flag, tmp_path / "own")
        assert result.exit_code == 3 and "INCOMPLETE at reference (equations)" in result.stdout
        assert "Passed" not in result.stdout and "equations" in result.stdout.partition("Not checked:")[2]
    result = run(checkpoint("llama"), "--json", "--report", tmp_path / "page.html")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["result"]) == (3, False, "incomplete")
    assert "<title>Incomplete" in (tmp_path / "page.html").read_text()


def test_a_stored_head_that_differs_from_tied_embeddings_passes(run, copy):
    formats.edit_json(copy / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert (result := run(copy)).exit_code == 0, result.stdout


def test_no_code_of_a_folder_is_run(copy):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    kinds = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Model")
    formats.edit_json(copy / "config.json", lambda config: config.update(auto_map=kinds))
    assert verify(copy).passed and not (copy / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: [tensors.pop(name) for name in list(tensors) if "." in name],
        lambda tensors: [tensors.pop(name) for name in list(tensors) if name.endswith(".input")],
        lambda tensors: tensors.update(
            {n: x.bfloat16() for n, x in tensors.items() if x.is_floating_point()}
        ),
    ],
    ids=["logits alone", "outputs alone", "bfloat16"],
)
def test_a_sparser_golden_file_raises_no_alarm(run, saved, checkpoint, tmp_path, change):
    rewrite(path := shutil.copy(saved, tmp_path), change)
    for flags in ((), ("--quantization", "none", "--dtype", "float32")):
        assert (result := run(checkpoint("llama"), "--golden", path, *flags)).exit_code == 0, result.stdout


def test_a_misnamed_point_is_reported(run, saved, checkpoint, tmp_path):
    rewrite(path := shutil.copy(saved, tmp_path), lambda tensors: tensors.update(misnamed=torch.zeros(60)))
    assert "nothing here corresponds to misnamed " in run(checkpoint("llama"), "--golden", path).stdout


@pytest.mark.parametrize("is_private", [False, True])
def test_a_golden_file_is_as_readable_as_any_other_unless_its_weights_are_private(
    run, copy, tmp_path, is_private
):
    copy.chmod(0o755)
    for path in copy.glob("*.safetensors"):
        path.chmod(0o600 if is_private else 0o644)
    (other := tmp_path / "other").touch(0o600 if is_private else 0o666)
    assert run(copy, "--save-golden", saved := tmp_path / "golden", "--tokens", 60).exit_code == 0
    assert saved.stat().st_mode == other.stat().st_mode


def test_the_html_report_escapes_markup(run, saved, checkpoint, tmp_path):
    hostile, tags, texts = '<script>alert(1)</script><img src="x">[bold]', set(), []
    rewrite(path := shutil.copy(saved, tmp_path), len, source=hostile)
    result = run(checkpoint("llama"), "--golden", path, "--report", tmp_path / "report.html")
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert hostile in texts and hostile in result.stdout and not tags & {"script", "img", "link"}


@pytest.mark.parametrize(
    ("change", "metadata", "message"),
    [
        (len, {"daybreak_golden": "2"}, "of version '2'"),
        (len, {"sha256": "["}, "cannot be used"),
        (lambda tensors: tensors.pop("logits"), {}, "`logits` must"),
        (lambda tensors: tensors["tokens"].fill_(-1), {}, "within the vocabulary"),
        (lambda tensors: tensors.update({"norm.epsilon": torch.zeros(3)}), {}, "must be one float"),
        (lambda tensors: tensors.update(image=torch.zeros(3)), {}, "`image` must"),
        (lambda tensors: tensors.update(logits=torch.zeros(60, 999)), {}, "is not for"),
    ],
)
def test_a_bad_golden_file_is_refused(run, saved, checkpoint, tmp_path, change, metadata, message):
    rewrite(path := shutil.copy(saved, tmp_path), change, **metadata)
    with pytest.raises(SetupError, match=message):
        run(checkpoint("llama"), "--golden", path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give MODEL"),
        ("{} --golden {}/config.json", "Cannot read --golden"),
        ("{} --golden {}/model.safetensors", "is no golden file"),
        ("{} --golden a --tokens 64", "--tokens is for a new reference"),
        ("{} --tokens 99999999", "positions"),
        ("{} --tensor-parallel-size 2", "Add --release"),
        ("{} --release --tensor-parallel-size 7", "sizes that work"),
        ("{} --revision v2", "--revision"),
        ("{} --api-key k", "Add --url"),
        ("{} --report {}", "Cannot write --report"),
        ("{} --report {}/model.safetensors", "a .html file of its own"),
        ("{} --max-model-len 64", "Add --release"),
        ("{} --save-golden {}/model.safetensors", "is no golden file"),
        ("{} --max-perplexity nan", "from 1 up"),
        ("--url --json", "must look like"),
        ("--url=", "must look like"),
        ("--url ftp://mesh.invalid", "must look like"),
        ("--url http://mesh.invalid --profile", "does not apply to --url"),
    ],
)
def test_bad_options_are_refused(run, copy, words, message):
    with pytest.raises(SetupError, match=message):
        run(*words.replace("{}", str(copy)).split())


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_moe", "kimi_linear"])
@pytest.mark.parametrize(
    "format",
    [
        formats.compressed_tensors(),
        formats.compressed_tensors(8, None),
        formats.gptq(),
        formats.awq(),
        formats.fp8(),
    ],
    ids=["int4", "int8", "gptq", "awq", "fp8"],
)
def test_a_quantized_checkpoint_is_compared_with_its_dequantized_weights(
    checkpoint, tmp_path, family, format
):
    # GPTQ and AWQ pack eight outputs into a word, but the tiny Kimi's b_proj has only four.
    floats = r"(?!.*\.b_proj)" if format[1]["quant_method"] in ("gptq", "awq") else ""
    folder, _ = formats.convert(checkpoint(family), tmp_path, format, floats + formats.PROJECTIONS)
    report = verify(folder, quantization=None)
    assert report.passed and "transformers" in report.facts["reference"], report.conclusion


@pytest.mark.long
def test_the_result_is_incomplete_without_an_independent_reference(checkpoint):
    report = verify(checkpoint("kimi_k3", mxfp4=True), quantization=None)
    assert report.result == "incomplete" and "equations" in report.skipped, report.conclusion
