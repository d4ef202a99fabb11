"""Runs Kimi through a whole mesh: its golden results, its vocabulary and chat format, and a long prompt."""

import base64
import io
import json
import random
import shutil

import numpy as np
import pytest

from testkit.golden import golden_image, read_golden

EXACT = ("--quantization", "none", "--dtype", "float32")


def image_question():
    golden_image().save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this picture?"},
    ]
    return [{"role": "user", "content": content}]


def best_logprobs(logits):
    """Return the 20 highest log-probabilities, in descending order."""
    return np.sort(logits - np.logaddexp.reduce(logits))[:-21:-1]


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.long), {"mxfp4": True}], ids=str)
@pytest.mark.parametrize("family", [pytest.param("kimi_k3", marks=pytest.mark.long), "kimi_k31"])
def test_golden_results(start_mesh, checkpoint, family, options):
    golden, vision = read_golden(family), read_golden("vision")
    with start_mesh(checkpoint(family, **options), *EXACT) as mesh:
        [text] = mesh.complete(golden["prompt"], max_tokens=16, temperature=0, echo=True, logprobs=0)[
            "choices"
        ]
        body = {
            "messages": image_question(),
            "max_tokens": 2,
            "temperature": 0,
            "logprobs": True,
            "top_logprobs": 20,
        }
        seen = mesh.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        assert mesh.total("prefilled_tokens", "decode") == 0
    assert text["token_ids"] == golden["greedy"]
    text_errors = np.subtract(text["logprobs"]["token_logprobs"][1:300], golden["prompt_logprobs"])
    assert seen["usage"]["prompt_tokens"] == len(vision["prompt"])
    best = [entry["logprob"] for entry in seen["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    vision_errors = best - best_logprobs(np.array(vision["last_logits"]))
    print("Largest differences:", np.abs(text_errors).max(), np.abs(vision_errors).max())
    assert np.abs([*text_errors, *vision_errors]).max() < 1e-4


def test_a_folder_as_published_has_no_template_and_a_tiktoken_vocabulary(start_mesh, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("kimi_k31", mxfp4=True), tmp_path / "model")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(lines))
    names = "open", "close", "end_of_msg", "sep", "media_begin", "media_content", "media_end", "media_pad"
    added = {
        token_id: {"content": f"<|{name}|>", "special": True} for token_id, name in enumerate(names, 256)
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))

    with start_mesh(folder) as mesh:
        assert "Quantization is as stored by compressed-tensors, and for float matrices none" in mesh.output
        body = {"messages": image_question()}
        tokens = mesh.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
        prompt = mesh.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        reply = mesh.http.post("/v1/chat/completions", json=body | {"max_tokens": 4, "ignore_eos": True})
    assert f"<|media_begin|>image 130x75<|media_content|>{'<|media_pad|>' * 15}<|media_end|>What is" in prompt
    assert reply.raise_for_status().json()["usage"]["total_tokens"] == len(tokens) + 4


def test_a_long_prefill_reports_progress_lets_others_pass_and_can_be_cancelled(start_mesh, checkpoint):
    length = 1_000_000
    body = {"prompt": random.Random(0).choices(range(256), k=length), "max_tokens": 2, "stream": True}
    with start_mesh(checkpoint("kimi_k31", long=True)) as mesh:
        alone = mesh.complete([1, 2, 3], temperature=0)["choices"]
        with mesh.http.stream("POST", "/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            assert next(lines).startswith(": progress")
            assert mesh.complete([1, 2, 3], temperature=0)["choices"] == alone
            assert mesh.total("running", "prefill") == 1
        mesh.wait_until_idle()
        assert 0 < mesh.total("prefilled_tokens") < length
