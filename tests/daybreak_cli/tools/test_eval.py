"""Tests `daybreak eval` against a fake server with known abilities, and against real models."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from daybreak_cli.main import app
from daybreak_cli.tools.eval.run import accuracy_shortfall
from daybreak_cli.tools.sample_images import draw_shape, is_right
from daybreak_core.errors import SetupError
from testkit.mesh.processes import SMOLLM, SMOLVLM, Mesh
from tests.e2e.third_party import programs_of, write_tasks

MEMORY = 400  # Words.


class Forgetful(BaseHTTPRequestHandler):
    """Fakes a model that recalls only the last `MEMORY` words and calls every image red.

    Each word is one token, whose probability is 1 over its position.
    """

    def do_GET(self):
        self.answer(200, {"data": [{"id": "[bold]$x^$", "max_model_len": 1024}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = body.get("prompt") or body["messages"][0]["content"]
        words = prompt.split() if isinstance(prompt, str) else prompt
        if self.path == "/tokenize":
            return self.answer(200, {"tokens": [7] * len(words)})
        if self.path in ("/plain/tokenize", "/mute/tokenize") or self.path.startswith("/broken"):
            return self.answer(404, {"error": {"message": "No such thing."}})
        text = "Red." if isinstance(words[0], dict) else " ".join(re.findall(r"\d{6}", str(words[-MEMORY:])))
        scores = [None, *(-math.log(position) for position in range(1, len(words) + 1))]
        if self.path.startswith("/mute"):
            text, scores = "", [math.nan] * len(scores)
        choice = {"text": text, "message": {"content": text}, "logprobs": {"token_logprobs": scores}}
        return self.answer(200, {"choices": [choice], "usage": {"prompt_tokens": len(words)}})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Forgetful) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("abc " * 10_000)
    return tmp_path / "text"


def run(url, kind, *words):
    return CliRunner().invoke(app, ["eval", kind, "--url", url, *map(str, words)], catch_exceptions=False)


def figures(url, kind, *words):
    result = run(url, kind, "--json", *words)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["passed"] else 1)
    return report


@pytest.mark.parametrize(("path", "unit"), [("", "tokens"), ("/plain/v1", "characters")])
def test_perplexity_is_that_of_each_windows_second_half(url, text, path, unit):
    report = figures(url + path, "perplexity", text, "--window", 1000, "--max-perplexity", 700)
    assert report["perplexity"] == pytest.approx(math.exp((math.lgamma(1000) - math.lgamma(501)) / 499))
    assert (report["windows"], report["scored_tokens"], report["cut_by"]) == (10, 4990, unit)
    assert not report["passed"]


@pytest.mark.parametrize("form", ["--chat", "--no-chat"])
def test_retrieval_maps_what_a_model_forgets(url, form):
    report = figures(url, "retrieval", form, "--depths", "0,50,100", "--min-accuracy", 0.5)
    found = {(cell["length"], cell["depth"]): cell["accuracy"] for cell in report["cells"]}
    assert found == {(512, 0): 0, (512, 50): 1, (512, 100): 1, (1024, 0): 0, (1024, 50): 0, (1024, 100): 1}
    assert all(0.9 < (cell["prompt_tokens"] + 32) / cell["length"] <= 1 for cell in report["cells"])
    assert report["passed"]


def test_the_heat_map_is_printed_and_drawn(url, tmp_path):
    result = run(url, "retrieval", "--samples", 1, "--plot", tmp_path / "map.svg", "--min-accuracy", 1)
    assert result.exit_code == 1 and re.search(r"50% +100%\s+0%", result.stdout)
    assert "[bold]$x^$" in result.stdout and "[bold]$x^$" in (tmp_path / "map.svg").read_text()


def test_images_are_scored_by_their_facts(url):
    reds = sum(draw_shape(seed)[1][0] == "red" for seed in range(12))
    assert reds and list(figures(url, "images")["by_question"].values()) == [reds / 12, 0, 0]
    assert is_right("The digit is Seven.", "7") and is_right("A red circle, not a square.", "circle")
    assert not (is_right("It is coloured.", "red") or is_right("17", "7") or is_right("Blue or red.", "red"))


@pytest.mark.parametrize(
    ("path", "words", "message"),
    [
        ("", "perplexity {} --window 20000", "shorter than one window"),
        ("", "perplexity {}.missing", "Cannot read"),
        ("/broken", "perplexity {}", "HTTP 404, No such thing"),
        ("/broken", "images", "takes images"),
        ("/broken", "retrieval --model other", "does not serve other"),
        ("", "retrieval --lengths 2000", "context is 1024"),
        ("", "retrieval --lengths 40", "leaves no room"),
        ("", "retrieval --depths 0,101", "from 0 to 100"),
        ("", "retrieval --plot {}.gif", "ends in .png"),
        ("", "tasks gsm8k --program {}", "There is no program"),
        ("", "tasks gsm8k --program false", "gave no results"),
    ],
)
def test_faults_are_explained(url, text, path, words, message):
    with pytest.raises(SetupError, match=message):
        run(url + path, *words.replace("{}", str(text)).split())


@pytest.mark.long
def test_real_models(tmp_path):
    import torch
    import transformers

    from daybreak_cli.tools.verify.model.sample import PASSAGE

    (tmp_path / "text").write_text(PASSAGE)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(PASSAGE)[:128]).view(2, 64)
    logits = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)(ids).logits
    expected = torch.nn.functional.cross_entropy(logits[:, 32:-1].mT, ids[:, 33:]).exp().item()

    with Mesh(SMOLLM, "--prefill", 0, "--quantization", "none") as mesh:
        report = figures(mesh.url, "perplexity", tmp_path / "text", "--window", 64)
        assert report["perplexity"] == pytest.approx(expected, rel=0.01)
        flags = "--lengths", 256, "--depths", "0,100", "--no-chat", "--max-tokens", 10
        assert figures(mesh.url, "retrieval", *flags)["accuracy"] == 1
    with Mesh(SMOLVLM, "--prefill", 0) as mesh:
        assert figures(mesh.url, "images", "--pictures", 3, "--min-accuracy", 0.6)["passed"]


@pytest.mark.long
def test_tasks_of_the_real_lm_eval(tmp_path, monkeypatch):
    harness = "--api-key", "key", "--program", programs_of("evals") / "lm_eval"
    harness += "--", "--include_path", tmp_path
    with Mesh(SMOLLM, "--prefill", 0, api_key="key") as mesh:
        monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
        monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("PYTHONPATH", False)
        scores = figures(mesh.url, "tasks", write_tasks(tmp_path), *harness)["scores"]
        assert [(each["metric"], each["value"]) for each in scores] == [("acc", 1), ("exact_match", 1)]
        assert figures(mesh.url, "tasks", "write", "--chat", *harness)["scores"][0]["metric"] == "exact_match"


@pytest.mark.parametrize("kind", ["images", "retrieval"])
def test_empty_replies_fail_with_no_limit_given(url, kind):
    result = run(f"{url}/mute", kind)
    assert result.exit_code == 1 and "nothing was measured" in result.stdout


def test_log_probabilities_that_are_no_numbers_fail_with_no_limit_given(url, text):
    with pytest.raises(SetupError, match="NaN"):
        run(f"{url}/mute", "perplexity", text, "--windows", 1)
    assert "nothing was measured" in accuracy_shortfall(math.nan, None)


def test_a_text_scores_the_same_however_it_was_saved(url, text):
    reports = []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]:
        text.write_text("ab\nc " * 1000, encoding, newline=newline)
        reports.append(figures(f"{url}/plain", "perplexity", text))
    assert reports == reports[:1] * 3


def test_an_accuracy_that_is_no_number_meets_no_limit():
    assert (
        accuracy_shortfall(float("nan"), 0.5)
        and not accuracy_shortfall(0.5, 0.5)
        and not accuracy_shortfall(0.0, None)
    )
