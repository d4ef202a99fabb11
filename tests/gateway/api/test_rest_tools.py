"""Tests tool calls, reasoning and structured output in chat completions, through OpenAI's client."""

from itertools import accumulate

import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, TypeAdapter

from gateway.api.openai.completions import schemas
from tests.gateway.agents import EVERYTHING, PARIS, SCHEMA, TOOLS, say, work_of, work_of_chat
from tests.gateway.conftest import events, user
from tests.gateway.scripted import NAME

CHAT = "/v1/chat/completions"
ASK = {"model": NAME, "messages": user("Hi"), "tools": TOOLS}


def test_a_stream_and_a_whole_reply_have_the_same_reasoning_text_and_calls(agent):
    say(agent, EVERYTHING)
    whole = agent.http.post(CHAT, json=ASK).json()
    TypeAdapter(schemas.ChatCompletion).validate_python(whole, extra="forbid")
    with agent.openai.chat.completions.stream(**ASK) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (ChatCompletion.model_validate(whole), streamed):
        ((message, reason),) = [(choice.message, choice.finish_reason) for choice in reply.choices]
        assert (message.reasoning, message.reasoning_content) == ("Hmm é.", "Hmm é.")
        assert (message.content, reason) == ("One moment.", "tool_calls")
        calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls]
        assert calls == [("function", "weather", PARIS), ("function", "clock", "{}")]
        assert len({call.id for call in message.tool_calls}) == 2
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] >= len("Hmm é.")


def test_a_reply_of_calls_alone_has_no_content_and_reasoning_can_be_left_out(agent):
    say(agent, EVERYTHING.replace("One moment.", ""))
    message = agent.http.post(CHAT, json=ASK | {"include_reasoning": False}).json()["choices"][0]["message"]
    assert (message["content"], set(message)) == (None, {"role", "content", "tool_calls"})


def test_a_structured_reply(agent):
    class Place(BaseModel):
        city: str

    say(agent, PARIS)
    reply = agent.openai.chat.completions.parse(model=NAME, messages=user("Hi"), response_format=Place)
    assert reply.choices[0].message.parsed == Place(city="Paris")


@pytest.mark.parametrize(
    ("over_rest", "over_grpc"),
    [
        ({"tool_choice": "none"},) * 2,
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        (
            {"tool_choice": {"type": "function", "function": {"name": "clock"}}},
            {"tool_choice": "required", "allowed_tools": ["clock"], "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}},
            {"allowed_tools": ["clock"]},
        ),
        ({"reasoning_effort": "none"},) * 2,
        ({"chat_template_kwargs": {"mood": "good"}},) * 2,
        ({"thinking_token_budget": 3}, {"max_reasoning_tokens": 3}),
    ],
)
def test_each_option_gives_workers_the_same_work_as_over_grpc(agent, over_rest, over_grpc):
    work = work_of_chat(agent, **ASK, **over_rest)
    assert work != work_of_chat(agent, **ASK)
    agent.client.chat("Hi", tools=TOOLS, seed=1, **over_grpc)
    assert work == (list(agent.script.last_sequence.token_ids), [], agent.script.last_sequence.sampling)


@pytest.mark.parametrize(
    ("meant", "variants"),
    [
        (
            {"json_schema": SCHEMA},
            [
                {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
                {"response_format": {"type": "json_object", "schema": SCHEMA}},
                {"structured_outputs": {"json": SCHEMA, "regex": None}},
                {"guided_json": SCHEMA},
                {"json_schema": SCHEMA},
            ],
        ),
        (
            {"json_object": True},
            [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
        ),
        ({"regex": "a+"}, [{"structured_outputs": {"regex": "a+"}}, {"guided_regex": "a+"}]),
        ({"choice": ["a"]}, [{"structured_outputs": {"choice": ["a"]}}, {"guided_choice": ["a"]}]),
        (
            {"grammar": (grammar := 'root ::= "a"')},
            [{"structured_outputs": {"grammar": grammar}}, {"guided_grammar": grammar}, {"grammar": grammar}],
        ),
    ],
)
def test_every_way_to_request_a_format(mesh, meant, variants):
    mesh.client.generate("a", output_format=meant, seed=1)
    completing = mesh.script.last_sequence.sampling
    mesh.client.chat("a", output_format=meant, seed=1)
    chatting = mesh.script.last_sequence.sampling
    assert completing != work_of(mesh, "/v1/completions", prompt="a")[2]
    for fields in variants:
        assert work_of(mesh, "/v1/completions", prompt="a", **fields)[2] == completing
        assert work_of_chat(mesh, messages=user("a"), **fields)[2] == chatting


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "both set"),
        ({"guided_regex": "("}, "guided_regex", ""),
        ({"response_format": {"type": "json_schema"}}, "response_format", "no `schema`"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type", "json_schema"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern", "does not implement"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice.type", "required"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice", "lacks"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "nap"}}}, "tool_choice", "nap"),
    ],
)
def test_bad_options_are_named(agent, fields, param, hint):
    error = agent.http.post(CHAT, json={"messages": user("Hi"), **fields}).json()["error"]
    assert (error["param"], hint in error["message"], agent.script.calls) == (param, True, []), error


def test_usage_in_every_chunk(mesh):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": user("Hi"), "n": 2, "max_tokens": 3, "stream": True, "stream_options": options}
    chunks = events(mesh.http.post(CHAT, json=body))
    with_text = [any(choice["delta"].get("content") for choice in chunk["choices"]) for chunk in chunks]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(accumulate(with_text))
    assert sum(with_text) == 6
