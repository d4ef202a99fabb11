"""Tests prompts of a million tokens, and the progress reports during their prefill."""

import json
import os
import pty
import subprocess
import sys

import pytest

import daybreak
from gateway.streaming import generation
from tests.gateway.conftest import user
from tests.gateway.scripted import NAME, ScriptedMesh

MILLION = 2**20


@pytest.fixture
def slow_mesh(mesh, monkeypatch):
    monkeypatch.setattr(generation, "PROGRESS_SECONDS", 0.02)
    mesh.script.progress = [2, 4]
    return mesh


def test_a_whole_context_passes_both_apis(folder, shared_redis):
    overrides = {"text_config": {"max_position_embeddings": MILLION}}
    token_ids = [index % 251 for index in range(MILLION - 2)]
    with ScriptedMesh(folder, shared_redis, hf_overrides=overrides) as mesh:
        mesh.add("decode")
        assert mesh.client.generate(token_ids).usage.prompt_tokens == MILLION - 2
        assert list(mesh.script.last_sequence.token_ids) == token_ids
        reply = mesh.http.post("/v1/completions", json={"prompt": token_ids}).json()
        assert reply["usage"]["total_tokens"] == MILLION
        reply = mesh.http.post("/tokenize", json={"messages": user("a" * (MILLION - 4))}).json()
        assert reply["count"] == len(reply["tokens"]) == MILLION
        reply = mesh.http.post(
            "/v1/completions", json={"prompt": "a" * 5000, "echo": True, "logprobs": 0} | {"max_tokens": 0}
        ).json()
        assert reply["choices"][0]["logprobs"]["text_offset"] == list(range(5000))
        error = mesh.http.post("/tokenize", json={"prompt": "a " * 2 * MILLION}).json()["error"]
        assert error["code"] == "context_length_exceeded"


def test_a_stream_has_progress_comments_that_clients_skip(slow_mesh):
    body = {"prompt": "abcde", "add_special_tokens": False, "n": 2, "stream": True}
    lines = slow_mesh.http.post("/v1/completions", json=body).text.split("\n\n")
    reports = [json.loads(line.removeprefix(": progress ")) for line in lines if line.startswith(":")]
    assert lines[0].startswith(":")
    assert {report["prompt_tokens"] for report in reports} == {5}
    assert {report["computed_tokens"] for report in reports} & {2, 4}
    stream = slow_mesh.openai.chat.completions.create(model=NAME, messages=user("Hi"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hello there"


def test_grpc_reports_progress_only_if_asked(slow_mesh):
    assert all(delta.token_ids for delta in slow_mesh.client.generate_stream([1] * 5))
    first = next(slow_mesh.client.generate_stream([1] * 5, report_progress=True))
    assert first.progress in (daybreak.Progress(2, 5), daybreak.Progress(4, 5))
    (choice,) = slow_mesh.client.generate([1] * 5, report_progress=True, prompt_logprobs=0).choices
    assert (choice.text, len(choice.prompt_logprobs)) == ("Hello there", 4)


def test_a_quick_prefill_reports_nothing(mesh):
    mesh.script.progress = [1]
    assert "progress" not in mesh.http.post("/v1/completions", json={"prompt": "ab", "stream": True}).text


def test_the_chat_command_shows_progress_on_a_terminal(slow_mesh):
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as stderr:
        command = [sys.executable, "-m", "daybreak_cli", "chat", "Hi", "--url", slow_mesh.url]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, timeout=60)
        stderr.write(b".")  # So that the read cannot block.
        stderr.flush()
        assert (result.stdout, b"of 6 tokens" in shown.read(4096)) == (b"Hello there\n", True)
