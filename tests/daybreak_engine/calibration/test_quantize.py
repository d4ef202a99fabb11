"""Tests `daybreak quantize`, from its algorithms to the checkpoint that it writes."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import cache

import pytest
import torch
from rich.progress import Progress
from safetensors.torch import load_file
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.calibration import texts
from daybreak_engine.calibration.layerwise import divergences
from daybreak_engine.calibration.progress import CalibrationProgress
from daybreak_engine.calibration.rtn import quantize_uncalibrated
from daybreak_engine.calibration.run import Recipe, quantize_model
from quant import writer
from quant.gptq import compute_hessian, damp_hessian, quantize_gptq, quantize_weighted_rtn
from quant.rtn import dequantize
from quant.schemes import WeightFormat
from quant.smoothing import smoothing_factors
from testkit.checkpoints import TOKEN_ID
from testkit.engine import all_logits, make_runner
from tests.daybreak_engine.weights.test_loader import edit_tensors
from tests.manifests import write_manifest
from tests.quant.formats import convert, edit_json, fp8
from tests.quant.test_cache import modes

WORDS = re.findall(r"\w+", " ".join(texts.TASKS + texts.TOPICS))


def prose(words, seed):
    picks = torch.randint(len(WORDS), (words,), generator=torch.Generator().manual_seed(seed))
    return " ".join(WORDS[pick] for pick in picks)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(prose(1000, seed=0))
    return path


def quantize(source, out, scheme, text, tokens=1024, **options):
    settings = Settings(model=str(source), cache_dir=out.parent / "cache", threads=1)
    recipe = Recipe(scheme, text, tokens, **options)
    return quantize_model(settings, open_model(settings), recipe, out, Progress(disable=True))


def divergence(source, folder, **options):
    """Return the mean KL divergence of the model served from `folder` from the float model in `source`."""
    tokens = list(prose(80, seed=1).encode())[:256]
    exact = all_logits(make_runner(source, quantization="none", threads=1), tokens)
    return float(divergences(exact, all_logits(make_runner(folder, threads=1, **options), tokens)).mean())


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def eight_bit_modules(folder):
    groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    return {
        name for group in groups.values() if group["weights"]["num_bits"] == 8 for name in group["targets"]
    }


@pytest.fixture(scope="module")
def quantized(checkpoint, text, tmp_path_factory):
    @cache
    def make(family, scheme, **options):
        out = tmp_path_factory.mktemp("quantized") / "out"
        return out, quantize(checkpoint(family), out, scheme, text, **options)

    return make


@pytest.mark.parametrize("format", [WeightFormat(4, 32, 16), WeightFormat(8, 64, 16)], ids=["4", "8"])
def test_gptq_gives_the_codes_of_the_papers_algorithm(format):
    """Compare with the textbook algorithm, which inverts the Hessian again after each column."""
    torch.manual_seed(0)
    x, weight = torch.randn(500, 64) @ torch.randn(64, 64), torch.randn(24, 64)
    hessian = damp_hessian(compute_hessian(x), 500)
    [ours] = quantize_gptq(weight[None], hessian[None], format)
    left, rest = hessian.diagonal().argsort(descending=True).tolist(), weight.double()
    codes, top = torch.empty_like(ours.codes), 7 if format.bits == 4 else 127
    while left:
        inverse, step = hessian.double()[left][:, left].inverse(), ours.scales[:, left[0] // format.group]
        codes[:, left[0]] = (rest[:, left[0]] / step).round().clamp(-top - (top == 7), top)
        rest[:, left] -= torch.outer(rest[:, left[0]] - codes[:, left[0]] * step, inverse[0] / inverse[0, 0])
        left.pop(0)
    assert (codes != ours.codes).float().mean() < 0.01
    rtn = quantize_weighted_rtn(weight, format, torch.ones(64))
    errors = [(x @ (dequantize(each) - weight).T).norm() for each in (ours, rtn)]
    assert errors[0] < 0.85 * errors[1]


def test_all_zero_inputs_and_weights_are_quantized():
    weight = torch.cat([torch.zeros(2, 64), torch.ones(2, 64)])
    format = WeightFormat(4, 32, 16)
    [result] = quantize_gptq(weight[None], damp_hessian(compute_hessian(torch.zeros(9, 64)), 9)[None], format)
    torch.testing.assert_close(dequantize(result), weight, atol=0.01, rtol=0)
    assert smoothing_factors(torch.zeros(9, 64), weight, format).isfinite().all()


def families_and_schemes():
    quick = {("granitemoe", "w4a16"), ("granitemoe", "w8a8"), ("qwen2", "w4a8")}
    for pair in ((family, scheme) for family in FAMILIES for scheme in ("w8a8", "w4a16", "w4a8")):
        yield pytest.param(*pair, marks=() if pair in quick else pytest.mark.long)


@pytest.mark.parametrize(("family", "scheme"), list(families_and_schemes()))
def test_the_folder_is_served_as_the_report_says(checkpoint, quantized, family, scheme, caplog):
    folder, report = quantized(family, scheme)
    served = divergence(checkpoint(family), folder)
    assert "as stored." not in caplog.text
    assert served < divergence(checkpoint(family), checkpoint(family), quantization="w4a16") / 1.5
    assert report.divergence / 5 < served < 5 * report.divergence
    assert abs(report.perplexity / report.float_perplexity - 1) < 0.1


def with_attention_outliers(tensors):
    """Add an outlier channel to attention's output. It comes from a bias, so smoothing cannot remove it."""
    for layer in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        tensors[f"{layer}.v_proj.bias"][5] = 50
        tensors[f"{layer}.o_proj.weight"][:, 5::32] = 0


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "w4a8"])
def test_the_default_is_no_worse_than_load_time_rtn(checkpoint, text, tmp_path, scheme):
    edit_tensors(source := shutil.copytree(checkpoint("qwen2"), tmp_path / "model"), with_attention_outliers)
    report = quantize(source, tmp_path / "out", scheme, text)
    rtn = divergence(source, source, quantization=scheme)
    assert divergence(source, tmp_path / "out") <= rtn
    assert report.is_calibrated and rtn / 2 < report.plain_divergence < 2 * rtn


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_calibration_that_does_harm_is_not_written(checkpoint, text, tmp_path, monkeypatch, scheme):
    def corrupted_gptq(weights, hessian, format):
        return quantize_gptq(weights.flip(1), hessian, format)

    monkeypatch.setattr("daybreak_engine.calibration.backend.quantize_gptq", corrupted_gptq)
    report = quantize(source := checkpoint("qwen3_moe"), tmp_path / "out", scheme, text)
    assert divergence(source, tmp_path / "out") < 1.5 * divergence(source, source, quantization=scheme)
    assert not report.is_calibrated and report.divergence <= report.plain_divergence


@pytest.mark.parametrize(("family", "rotates"), [("llama", None), ("granitemoe", None), ("llama", False)])
def test_load_time_rtn_is_written_if_nothing_beats_it(
    checkpoint, text, tmp_path, monkeypatch, caplog, family, rotates
):
    """Give all matrices 8 bits without rotation, and corrupt that format in both GPTQ and RTN."""

    def corrupted_rtn(weight, format):
        return quantize_uncalibrated(
            weight.flip(0) if format.bits == 8 and not format.rotation else weight, format
        )

    def corrupted_gptq(weights, hessian, format):
        return quantize_gptq(weights.flip(1), hessian, format)

    monkeypatch.setattr("daybreak_engine.calibration.rtn.quantize_uncalibrated", corrupted_rtn)
    monkeypatch.setattr("daybreak_engine.calibration.backend.quantize_gptq", corrupted_gptq)
    source, out = checkpoint(family), tmp_path / "out"
    report = quantize(source, out, "w4a8", text, max_size=10**9, rotates=rotates)
    if rotates is False:
        assert report.divergence > report.plain_divergence and "without --no-rotate" in caplog.text
    else:
        assert not report.is_calibrated and "less accurate" not in caplog.text
        assert report.divergence == pytest.approx(report.plain_divergence, rel=0.02)
        assert divergence(source, out) < 1.1 * divergence(source, source, quantization="w4a8")


def test_a_stored_head_and_further_templates_are_carried_over(checkpoint, text, tmp_path):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    (source / "additional_chat_templates").mkdir()
    shutil.copy(source / "chat_template.jinja", source / (name := "additional_chat_templates/tool_use.jinja"))
    quantize(source, out := tmp_path / "out", "w8a8", text)
    assert divergence(checkpoint("llama"), out) < 0.002
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert (out / name).read_text() == (source / name).read_text()
    (out / name).write_text("changed")
    with pytest.raises(SetupError, match=r"tool_use\.jinja is damaged"):
        open_model(Settings(model=str(out)))


def test_progress_is_private_and_so_is_the_result_of_private_weights(
    checkpoint, text, tmp_path, monkeypatch, open_umask
):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writer, "write_folder", lambda *_: 1 / 0)
        quantize(source, tmp_path / "out", "w8a8", text, tokens=256)
    assert list((tmp_path / "cache").rglob("notes.json")) and modes(tmp_path / "cache") == {0o700, 0o600}

    (tmp_path / "made by the user").mkdir(0o750)
    for name, mode, expected in [
        ("public", 0o644, {0o755, 0o644}),
        ("made by the user", 0o644, {0o750, 0o640}),
        ("private", 0o600, {0o700, 0o600}),
    ]:
        (source / "model.safetensors").chmod(mode)
        quantize(source, tmp_path / name, "w8a8", text, tokens=256)
        assert modes(tmp_path / name) == expected
    (source / "model.safetensors").chmod(0o644)
    (tmp_path / "closed").mkdir(0o700)
    quantize(source.rename(tmp_path / "closed/model"), tmp_path / "hidden", "w8a8", text, tokens=256)
    assert modes(tmp_path / "hidden") == {0o700, 0o600}


def test_rotation_is_recorded_and_served(checkpoint, quantized):
    folder, _ = quantized("llama", "w8a8")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert {each["head_dim"] for each in config["transform_config"]["config_groups"].values()} == {64, 128}
    assert divergence(checkpoint("llama"), folder) < 0.002


def test_smoothquant_handles_outlier_channels_and_leaves_the_router_exact(checkpoint, text, tmp_path):
    def add_outliers(tensors):
        for name, tensor in tensors.items():
            if "layernorm" in name or re.search(r"(v|up)_proj", name):
                tensor[5::32] *= 64
            if re.search(r"(_proj|mlp\.gate)\.weight", name):
                tensor[:, 5::32] /= 64

    edit_tensors(source := shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "model"), add_outliers)
    report = quantize(source, tmp_path / "out", "w8a8", text, rotates=False)
    assert max(report.worst_layers.values()) < 0.04
    assert divergence(source, tmp_path / "out") < divergence(source, source, quantization="w8a8") / 3
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out"))
    router, norm = (f"model.layers.1.{name}.weight" for name in ("mlp.gate", "post_attention_layernorm"))
    assert not torch.equal(before[norm], after[norm])
    assert torch.equal(before[router] * before[norm], after[router] * after[norm])


@pytest.mark.long
def test_an_expert_that_gets_no_tokens_is_quantized_well(checkpoint, text, tmp_path):
    layer = "model.layers.1.mlp"
    source = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")
    edit_tensors(source, lambda tensors: tensors[f"{layer}.gate.e_score_correction_bias"][2].fill_(-99))
    quantize(source, tmp_path / "out", "w4a16", text, max_size=10**9)
    for folder in (source, tmp_path / "out"):
        edit_tensors(folder, lambda tensors: tensors[f"{layer}.gate.e_score_correction_bias"][2].fill_(99))
    write_manifest(tmp_path / "out")
    assert divergence(source, tmp_path / "out") < divergence(source, source, quantization="w4a16")


def test_max_size_is_respected_and_the_most_sensitive_matrices_get_8_bits(checkpoint, text, tmp_path):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(1e-3))
    with pytest.raises(SetupError, match="this model needs") as error:
        quantize(source, tmp_path / "out", "w4a16", text, max_size=1000)
    min_size = int(re.search(r"needs (\d+)", str(error.value))[1])
    # Leave room to promote all but the last MLP, whose output was scaled down above.
    max_size = min_size + 128 * (2 * 3 * 128 + 3 * 192) * 7 // 16 + 8000
    quantize(source, tmp_path / "out", "w4a16", text, max_size=max_size)
    assert size_of(tmp_path / "out") <= max_size
    matrices = [name for name, x in load_file(source / "model.safetensors").items() if x.ndim == 2]
    expected = {name.removesuffix(".weight") for name in matrices if "layers.1.mlp" not in name}
    assert eight_bit_modules(tmp_path / "out") == expected
    assert divergence(source, tmp_path / "out") < 0.005


def test_the_folder_has_its_tokenizer_processor_and_hashes(checkpoint, text, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1 << 20)
    quantize(checkpoint("idefics3"), out := tmp_path / "out", "w8a8", text)
    hashes = json.loads((out / writer.MANIFEST).read_text())["sha256"]
    others = [path for path in out.iterdir() if path.name != writer.MANIFEST]
    assert hashes == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in others}
    assert {"tokenizer.json", "chat_template.jinja", "preprocessor_config.json"} < set(hashes)
    assert "model.safetensors.index.json" in hashes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out"]
    assert not list((tmp_path / "cache" / "quantize").iterdir())
    assert divergence(checkpoint("idefics3"), out) < 0.002


def test_an_fp8_checkpoint_is_calibrated(checkpoint, text, tmp_path):
    folder, twin = convert(checkpoint("llama"), tmp_path, fp8())
    for source in (folder, twin):
        quantize(source, tmp_path / f"{source.name}-out", "w8a8", text)
    assert len({(tmp_path / f"{n}-out/model.safetensors").read_bytes() for n in ("quantized", "twin")}) == 1


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize(
    "stop", [(CalibrationProgress, "commit", 2), (writer, "_sync_and_hash", 1)], ids=["layer", "writing"]
)
def test_an_interrupted_run_leaves_no_folder_and_resumes_to_the_same_bytes(
    checkpoint, quantized, text, tmp_path, monkeypatch, caplog, stop, damaged
):
    (owner, name, count), calls, source = stop, [], checkpoint("granitemoe")
    original, (whole, _) = getattr(owner, name), quantized("granitemoe", "w4a16")

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == count:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", "w4a16", text)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    if damaged:
        next((tmp_path / "cache").rglob("part-0.pack")).write_bytes(b"cut")
    with caplog.at_level("INFO"):
        quantize(source, tmp_path / "out", "w4a16", text)
    assert ("Resuming after layer" in caplog.text) != damaged
    assert (tmp_path / "out" / writer.MANIFEST).read_text() == (whole / writer.MANIFEST).read_text()


@pytest.mark.long
def test_a_killed_command_resumes(checkpoint, text, tmp_path):
    line = [sys.executable, "-m", "daybreak_cli", "quantize", checkpoint("kimi_k31"), "--quantization=w8a8"]
    line += ["--calibration", text, "--out", tmp_path / "out", "--cache-dir", tmp_path / "cache"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        next(entry for entry in process.stderr if "Calibrated layer 2" in entry)
        os.kill(process.pid, signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    assert "Resuming after layer" in subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert divergence(checkpoint("kimi_k31"), tmp_path / "out") < 0.05


def test_chats_are_rendered_and_plain_text_has_no_control_tokens(checkpoint, tmp_path):
    model, path = open_model(Settings(model=str(checkpoint("llama")))), tmp_path / "chats.jsonl"
    messages = [
        {"role": "user", "content": "x" * 200},
        {"role": "assistant", "content": [{"text": "\ud83d"}]},
    ]
    lines = [json.dumps({"messages": messages}), "", json.dumps({"text": "<|eos|>" * 20})]
    path.write_text("\r\n".join(lines), encoding="utf-16")
    document, chat = sorted(texts.read_sequences(model, path, 4096), key=len)
    assert max(document) < 256
    assert chat[:2] == [TOKEN_ID["<|bos|>"], TOKEN_ID["<|user|>"]]
    assert chat[-1] == TOKEN_ID["<|eos|>"]


def test_long_documents_are_used_whole_and_once_and_a_shortfall_is_reported(checkpoint, tmp_path, caplog):
    model, path = open_model(Settings(model=str(checkpoint("llama")))), tmp_path / "documents.jsonl"
    path.write_text(2 * (json.dumps({"text": prose(3000, seed=2)[:9000]}) + "\n"))
    assert sum(map(len, texts.read_sequences(model, path, 16384))) == 9000
    assert "gave 9000 of 16384 tokens" in caplog.text


def test_more_tokens_than_fit_are_refused(checkpoint, text, tmp_path, monkeypatch):
    monkeypatch.setattr("daybreak_engine.calibration.run.memory_limit", lambda: 1 << 20)
    with pytest.raises(SetupError, match="Lower --calibration-tokens"):
        quantize(checkpoint("llama"), tmp_path / "out", "w8a8", text)


def test_overflowing_activations_are_refused(checkpoint, text, tmp_path):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    edit_tensors(source, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].mul_(1e30))
    with pytest.raises(SetupError, match="overflow"):
        quantize(source, tmp_path / "out", "w8a8", text)


def test_a_changed_budget_restarts_the_run_and_the_users_files_are_not_copied(
    checkpoint, text, tmp_path, monkeypatch
):
    source = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writer, "write_folder", lambda *_: 1 / 0)
        quantize(source, tmp_path / "out", "w4a16", text, max_size=400_000)
    (source / "LICENSE").write_text("x" * 60_000)
    quantize(source, tmp_path / "out", "w4a16", shutil.copy(text, source / "private.txt"), max_size=400_000)
    assert size_of(tmp_path / "out") <= 400_000
    assert (tmp_path / "out/LICENSE").exists() and not (tmp_path / "out/private.txt").exists()
    assert divergence(source, tmp_path / "out") < 0.04


def command(folder, tmp_path, *flags):
    line = ["quantize", str(folder), "--quantization=w4a16", f"--out={tmp_path}/out", "--threads=1"]
    return CliRunner().invoke(app, [*line, f"--cache-dir={tmp_path}/cache", *map(str, flags)])


def test_the_model_generates_calibration_text_if_none_is_given(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("daybreak_cli.commands.quantize.configure_logging", lambda role: None)
    result = command(checkpoint("llama"), tmp_path, "--calibration-tokens=1K")
    assert result.exit_code == 0, result.exception
    assert re.search(
        r"Size .* MB.*Perplexity .*Divergence .*Worst layers.*model\.layers", result.stdout, re.S
    )
    source = checkpoint("llama")
    assert divergence(source, tmp_path / "out") < divergence(source, source, quantization="w4a16")


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        (["--quantization=none"], None, "must be one of w8a8"),
        (["--calibration=nowhere.txt"], None, "--calibration .* no such file"),
        (["--calibration-tokens=5"], None, "from 256"),
        (["--revision=v2"], None, "--revision"),
        (["--max-size=large"], None, "--max-size is 'large'"),
        (["--out=/usr"], None, "exists already"),
        (["--out=/nowhere", "--cache-dir=/nowhere/cache"], None, "lies in --out"),
        ([], b'{"messages": [{"role": "user", "content": "a"}], "tools": 5}', "`tools` must be"),
        ([], b'{"messages": [{"role": "user", "text": "Why?"}]}', "has no `content`"),
        (["--out=/dev/null/out"], None, "Cannot write"),
        ([], b"", "only 0 tokens"),
        ([], b"\xff\x00\x80", "not UTF-8"),
        ([], b'{"text": "a"}\n{"text": ', "Line 2 of"),
        ([], b'{"text": 5}', "Line 1 .* another shape"),
        ([], b'{"messages": [{"role": "cat"}]}', "role must be"),
        ([], b'{"messages": [{"role": "user", "content": [{"image_url": {}}]}]}', "only text"),
    ],
)
def test_bad_input_is_refused_by_name(checkpoint, tmp_path, monkeypatch, flags, content, message):
    monkeypatch.setattr("daybreak_cli.commands.quantize.configure_logging", lambda role: None)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
        flags = ["--calibration", tmp_path / "text"]
    with pytest.raises(SetupError, match=message):
        raise command(checkpoint("llama"), tmp_path, *flags).exception
    assert not (tmp_path / "out").exists()
