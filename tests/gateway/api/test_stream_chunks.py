"""Tests that a stream sends the role, the text and the finish reason in separate chunks, as OpenAI does."""

import pytest

from tests.gateway.agents import EVERYTHING, TOOLS, say
from tests.gateway.conftest import events, user
from tests.gateway.streaming.test_resume import read_events

CHAT = ("chat/completions", {"messages": user("Hi")})
COMPLETION = ("completions", {"prompt": "Hi"})


def choices_of(mesh, route, body):
    return [
        chunk["choices"][0] for chunk in events(mesh.http.post(f"/v1/{route}", json=body | {"stream": True}))
    ]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 1}, "H", "length"),
        ({"max_tokens": 5, "stop": "lo!"}, "Hello", "length"),
        ({"stop": "there!"}, "Hello there", "stop"),
    ],
)
def test_the_last_text_comes_before_the_finish_reason(mesh, options, text, reason):
    first, *middle, last = choices_of(mesh, CHAT[0], CHAT[1] | options)
    assert first == {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    assert all(choice["finish_reason"] is None and "role" not in choice["delta"] for choice in middle)
    assert "".join(choice["delta"].get("content", "") for choice in middle) == text
    assert last == {"index": 0, "delta": {}, "finish_reason": reason}

    *middle, last = choices_of(mesh, COMPLETION[0], COMPLETION[1] | options)
    assert "".join(choice["text"] for choice in middle if choice["finish_reason"] is None) == text
    assert last == {"index": 0, "text": "", "finish_reason": reason}


def test_calls_tokens_and_logprobs_come_before_the_finish_reason(agent):
    say(agent, EVERYTHING)
    options = {"tools": TOOLS, "logprobs": True, "return_token_ids": True, "max_tokens": 80}
    *earlier, last = choices_of(agent, CHAT[0], CHAT[1] | options)
    assert (last["delta"], last["token_ids"], last["logprobs"]) == ({}, [], {"content": []})
    assert [i for choice in earlier for i in choice["token_ids"]] == agent.script.tokens[:80]
    assert sum(len(choice["logprobs"]["content"]) for choice in earlier) == 80


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT[0], CHAT[1] | {"n": 2, "max_tokens": 3, "stop": "ll!"}),
        (CHAT[0], CHAT[1] | {"stop": "there!"}),
        (COMPLETION[0], COMPLETION[1] | {"echo": True, "max_tokens": 0}),
    ],
)
def test_a_stream_resumed_after_any_chunk_repeats_and_loses_nothing(mesh, route, body):
    def by_choice(events):
        return sorted((chunk["choices"][0] for _, chunk in events), key=lambda choice: choice["index"])

    whole = read_events(mesh.http.post(f"/v1/{route}", json=body | {"stream": True, "resumable": True}))
    assert len({event_id for event_id, _ in whole}) == len(whole)
    for count, (event_id, chunk) in enumerate(whole, 1):
        rest = read_events(mesh.http.get(f"/v1/streams/{chunk['id']}", headers={"Last-Event-ID": event_id}))
        assert by_choice(whole[:count] + rest) == by_choice(whole), event_id
