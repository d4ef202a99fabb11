"""Tests that stop strings and stop tokens end free text, also at special tokens, but no structured output."""

import json

import pytest
from transformers import AutoTokenizer

from testkit.checkpoints import TOKEN_ID, write_checkpoint
from tests.daybreak_core.tokenizer.test_files import write_sentencepiece
from tests.gateway.agents import WEATHER, say
from tests.gateway.conftest import events, user
from tests.gateway.scripted import EOS, ScriptedMesh

CHAT = "/v1/chat/completions"
USER, PAD = TOKEN_ID["<|user|>"], TOKEN_ID["<|pad|>"]
STOPS = [{"stop": ["\n", '"']}, {"stop_token_ids": [ord("\n"), ord('"')]}]
OBJECT = '{\n"city": "Paris"\n}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OBJECT}}}\n</tool_call>'
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]


def answer(mesh, **fields):
    response = mesh.http.post(CHAT, json={"messages": user("Hi"), "max_tokens": 200, **fields})
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["message"], choice["finish_reason"]


@pytest.mark.parametrize("stops", STOPS)
@pytest.mark.parametrize(
    "output",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER["parameters"]}}},
        {"structured_outputs": {"regex": "[^x]*"}},
        {"structured_outputs": {"choice": [OBJECT]}},
        {"structured_outputs": {"grammar": f"start: {json.dumps(OBJECT)}"}},
    ],
)
def test_stops_do_not_cut_enforced_text(agent, output, stops):
    say(agent, f"<think>a\nb</think>{OBJECT}")
    message, reason = answer(agent, **output, **stops)
    assert (message["reasoning"], message["content"], reason) == ("a\nb", OBJECT, "stop")
    assert list(agent.script.last_sequence.sampling.stop_token_ids) == [EOS]


@pytest.mark.parametrize("stops", STOPS)
@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_stops_do_not_cut_an_enforced_call(agent, tool_choice, stops):
    say(agent, CALL)
    message, reason = answer(agent, tools=STRICT, tool_choice=tool_choice, **stops)
    assert (message["tool_calls"][0]["function"]["arguments"], reason) == (OBJECT, "tool_calls")


@pytest.mark.parametrize("stops", STOPS)
def test_stops_still_end_the_free_text_beside_a_strict_tool(agent, stops):
    say(agent, "One\nTwo")
    assert answer(agent, tools=STRICT, **stops) == ({"role": "assistant", "content": "One"}, "stop")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|user|>", "Hi.\n"), ("\n<|user|>Wh", "Hi."), ("<|eos|>", "Hi.\nWhy?"), ("?<|eos|>", "Hi.\nWhy")],
)
def test_a_stop_that_spells_a_control_token_stops_there(agent, stop, text):
    agent.script.tokens = [*b"Hi", PAD, *b".\n", USER, *b"Why?", EOS]
    stops = ["|", "<|pad|>never", stop]
    for tools in ([], [{"type": "function", "function": WEATHER}]):
        assert answer(agent, stop=stops, tools=tools) == ({"role": "assistant", "content": text}, "stop")
    chunks = events(agent.http.post("/v1/completions", json={"prompt": "a", "stop": stops, "stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    reply = agent.client.generate("a", stop=stops)
    assert (reply.text, reply.choices[0].stop_string) == (text, stop)
    body = {"messages": user("Hi"), "max_tokens": 99, "stop_sequences": stops}
    message = agent.http.post("/v1/messages", json=body).json()
    assert message["content"] == [{"type": "text", "text": text}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", stop)


def test_a_control_token_stops_reasoning_too_and_waits_for_min_tokens(agent):
    agent.script.tokens = [*b"<think>a", USER, *b"b", USER, *b"c</think>d", EOS]
    assert answer(agent, stop="<|user|>")[0]["reasoning"] == "a"
    assert answer(agent, stop="<|user|>", min_tokens=9)[0]["reasoning"] == "ab"
    assert answer(agent, stop="a<|user|>")[0]["reasoning"] == "abc"


def test_a_sentencepiece_chat_reply_has_no_first_space(tmp_path, shared_redis):
    write_sentencepiece(folder := write_checkpoint("llama", tmp_path))
    oracle = AutoTokenizer.from_pretrained(folder)
    token_ids = oracle.convert_tokens_to_ids(["▁Hello", "▁a"])
    with ScriptedMesh(folder, shared_redis) as mesh:
        mesh.add("decode")
        mesh.script.tokens = [*token_ids, EOS]
        assert mesh.client.chat("ab").text == oracle.decode(token_ids) == "Hello a"
        # These replies continue a text, or must match a pattern exactly.
        assert mesh.client.generate("ab").text == " Hello a"
        begun = [*user("a"), {"role": "assistant", "content": "b"}]
        assert answer(mesh, messages=begun, continue_final_message=True)[0]["content"] == " Hello a"
        assert answer(mesh, structured_outputs={"regex": " Hello a"})[0]["content"] == " Hello a"
