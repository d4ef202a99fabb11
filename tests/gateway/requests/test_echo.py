"""Tests `echo`: the choices of a prompt share the work of encoding it, and the reply's size is limited."""

import grpc
import pytest

import daybreak
from gateway.api.openai.completions.replies import CompletionReply
from tests.gateway.conftest import events
from tests.gateway.scripted import ScriptedMesh


def complete(mesh, **body):
    return mesh.http.post("/v1/completions", json={"echo": True, "add_special_tokens": False} | body)


@pytest.mark.parametrize("stream", [False, True])
def test_choices_share_the_work_of_echoing_their_prompt(mesh, monkeypatch, stream):
    encoded, top_logprobs = [], CompletionReply._top_logprobs
    monkeypatch.setattr(
        CompletionReply, "_top_logprobs", lambda *call: encoded.append(1) or top_logprobs(*call)
    )
    prompts = ["abc" * 50, "xy" * 20]
    response = complete(mesh, prompt=prompts, logprobs=1, n=4, max_tokens=1, stream=stream)
    chunks = events(response) if stream else [response.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["text"]]
    assert sorted(choice["index"] for choice in choices) == list(range(8))
    for choice in choices:
        text = prompts[choice["index"] // 4] + "Hello there"[choice["index"]]
        assert choice["text"] == text
        assert choice["logprobs"] == {
            "tokens": list(text),
            "token_logprobs": [None, *(-ord(token) / 8 for token in text[1:])],
            "top_logprobs": [None, *({"A": -ord("A") / 8, token: -ord(token) / 8} for token in text[1:])],
            "text_offset": list(range(len(text))),
        }
    assert len(encoded) == 149 + 39 + 8
    assert sum(call.sequence.sampling.HasField("prompt_logprobs") for _, call in mesh.script.calls) == 2


def test_the_choice_that_computes_prompt_logprobs_fails_over(mesh):
    body = {"prompt": "abc", "logprobs": 1, "n": 3, "max_tokens": 4}
    expected = complete(mesh, **body).json()["choices"]
    mesh.script.faults["prefill"] = [(0, grpc.StatusCode.ABORTED)]
    assert complete(mesh, **body).json()["choices"] == expected
    assert not mesh.script.faults["prefill"]


@pytest.mark.parametrize("prompt", ["a " * 1000, "a" * 2000, [1] * 2000], ids=["words", "letters", "ids"])
def test_too_large_an_echo_is_refused_before_any_worker_is_called(mesh, prompt):
    for body in ({"prompt": prompt, "n": 256}, {"prompt": [prompt] * 16, "n": 16}):
        error = complete(mesh, logprobs=20, max_tokens=1, **body).json()["error"]
        assert error["param"] == "echo" and "8,388,608" in error["message"]
    with pytest.raises(daybreak.DaybreakError, match=r"`prompt_logprobs`.*8,388,608"):
        mesh.client.generate(prompt, n=256, prompt_logprobs=20, max_tokens=1)
    assert not mesh.script.calls


def test_an_echo_without_logprobs_is_limited_too(folder, shared_redis):
    overrides = {"text_config": {"max_position_embeddings": 2**16}}
    with ScriptedMesh(folder, shared_redis, hf_overrides=overrides) as mesh:
        mesh.add("decode")
        assert complete(mesh, prompt="a" * 32_769, n=256, max_tokens=0).json()["error"]["param"] == "echo"
        choices = complete(mesh, prompt="a" * 32_768, n=256, max_tokens=0).json()["choices"]
        assert [choice["text"] for choice in choices] == ["a" * 32_768] * 256
