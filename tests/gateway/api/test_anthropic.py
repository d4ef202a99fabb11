"""Tests /v1/messages against the types and the stream accumulator of Anthropic's client."""

import anthropic
import grpc
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from gateway.api.anthropic.schemas import AnthropicMessage
from tests.gateway.agents import (
    CONVERSATION,
    EVERYTHING,
    IMAGE_URL,
    PARIS,
    SCHEMA,
    TOOLS,
    named_events,
    outline,
    say,
    work_of,
    work_of_chat,
)
from tests.gateway.conftest import user
from tests.gateway.scripted import CACHED_TOKENS, NAME, ScriptedMesh

ROUTE = "/v1/messages"
OWN_TOOLS = [{"name": "weather", "description": "The weather.", "input_schema": SCHEMA}, {"name": "clock"}]
ASK = {"model": NAME, "messages": user("Hi"), "tools": OWN_TOOLS, "max_tokens": 500}


def client(mesh, **keys):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=mesh.url, max_retries=0, http_client=http, **keys or {"api_key": "any"}
    )


def gist(message):
    fields = ("thinking", "signature", "text", "name", "input")
    blocks = [[getattr(block, name) for name in fields if hasattr(block, name)] for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.to_dict()


def streamed_and_not(mesh, **fields):
    body = mesh.http.post(ROUTE, json=ASK | fields).json()
    TypeAdapter(AnthropicMessage).validate_python(body, extra="forbid")
    with client(mesh).messages.stream(**ASK | fields) as stream:
        assert gist(stream.get_final_message()) == gist(Message.model_validate(body))
    return gist(Message.model_validate(body))


def test_reasoning_text_and_calls(agent):
    say(agent, EVERYTHING)
    blocks, reason, _, usage = streamed_and_not(agent)
    assert blocks == [["Hmm é.", "unsigned"], ["One moment."], ["weather", {"city": "Paris"}], ["clock", {}]]
    assert (reason, usage["output_tokens"]) == ("tool_use", len(agent.script.tokens))
    assert usage["cache_read_input_tokens"] == CACHED_TOKENS
    counted = client(agent).messages.count_tokens(model=NAME, messages=user("Hi"), tools=OWN_TOOLS)
    assert (
        usage["input_tokens"] + CACHED_TOKENS
        == counted.input_tokens
        == agent.script.last_sequence.prompt_length
    )
    assert streamed_and_not(agent, thinking={"type": "adaptive", "display": "omitted"})[0] == blocks[1:]


def test_events_come_in_order(agent):
    say(agent, EVERYTHING)
    events = named_events(agent.http.post(f"{ROUTE}?beta=true", json=ASK | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert outline(events) == ["message_start", *block * 4, "message_delta", "message_stop"]
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ([["Hello there"]], "end_turn", None)),
        ({"stop_sequences": ["never", "o t"]}, ([["Hell"]], "stop_sequence", "o t")),
        ({"max_tokens": 2}, ([["He"]], "max_tokens", None)),
        ({"messages": user("a" * 4090), "tools": []}, ([["He"]], "model_context_window_exceeded", None)),
        ({"max_tokens": 0}, ([], "max_tokens", None)),
    ],
)
def test_reasons_to_stop(agent, fields, expected):
    assert streamed_and_not(agent, **fields)[:3] == expected


def test_a_call_that_is_truncated_or_broken_still_has_an_object(agent):
    say(agent, EVERYTHING)
    blocks, reason, *_ = streamed_and_not(agent, max_tokens=EVERYTHING.index("ris"))
    assert (blocks[-1], reason) == (["weather", {}], "max_tokens")
    say(agent, EVERYTHING.replace(PARIS, "{city: 1}"))
    assert client(agent).messages.create(**ASK).content[2].input == {"INVALID_JSON": "{city: 1}"}


def test_a_structured_reply(agent):
    class Place(BaseModel):
        city: str

    say(agent, PARIS)
    assert client(agent).messages.parse(**ASK, output_format=Place).parsed_output == Place(city="Paris")


def test_a_conversation_gives_workers_the_same_work_as_a_chat(agent):
    inline = {"type": "image", "source": {"type": "base64", "data": IMAGE_URL.partition(",")[2]}}
    linked = {"type": "image", "source": {"type": "url", "url": IMAGE_URL}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    turn = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "One moment.", "citations": None},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Paris"}},
        {"type": "tool_use", "id": "b", "name": "clock", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": ["Rain", linked]},
        {"type": "tool_result", "tool_use_id": "b", "content": "stopped", "is_error": True},
        {"type": "text", "text": "So?"},
    ]
    messages = [*user([inline, "Here?"]), {"role": "assistant", "content": turn}, *user(results)]
    work = work_of(agent, ROUTE, system=system, messages=messages, tools=OWN_TOOLS)
    assert work == work_of_chat(agent, messages=CONVERSATION, tools=TOOLS)


@pytest.mark.parametrize(
    ("own", "in_a_chat"),
    [
        ({"top_k": 3, "temperature": 0},) * 2,
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "low", "thinking_token_budget": 9},
        ),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, {"tool_choice": TOOLS[1]}),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"guided_json": SCHEMA}),
        (
            {"messages": (begun := [*user("Hi"), {"role": "assistant", "content": "Well,"}])},
            {"messages": begun, "continue_final_message": True, "add_generation_prompt": False},
        ),
        (
            {
                "messages": user(
                    [{"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}, "C"]
                ),
                "system": ["a", "b"],
            },
            {"messages": [{"role": "system", "content": "a\n\nb"}, *user("A\n\nB\nC")]},
        ),
    ],
)
def test_options_give_workers_the_same_work_as_in_a_chat(agent, own, in_a_chat):
    assert work_of(agent, ROUTE, **ASK | own) == work_of_chat(agent, **ASK | {"tools": TOOLS} | in_a_chat)


@pytest.mark.parametrize(
    ("fields", "status", "hint"),
    [
        ({"model": "claude"}, 404, f"The models are: {NAME}"),
        ({"messages": user("a" * 5000)}, 400, "prompt is too long"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "name": "a"}]}]},
            400,
            "`tool_result`",
        ),
        ({"messages": []}, 400, "`messages` is empty"),
        ({"stop_sequences": ["a"] * 65}, 400, "`stop_sequences`"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "a"}]},
            400,
            "the type 'web_search_20250305'. Turn it off",
        ),
        ({"tool_choice": {"type": "tool"}}, 400, "`name`"),
        ({"mcp_servers": [{}]}, 400, "does not implement `mcp_servers`"),
        ({"messages": user([{"type": "document", "source": {"type": "base64", "data": ""}}])}, 400, "'text'"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_this_apis_shape(agent, fields, status, hint, stream):
    response = agent.http.post(ROUTE, json=ASK | fields | {"stream": stream})
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, hint in error.message, agent.script.calls) == (status, True, []), error


def test_a_failure_in_a_stream(agent):
    agent.script.faults["decode"] = [(3, grpc.StatusCode.INTERNAL)]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client(agent).messages.create(**ASK, stream=True))


def test_either_header_carries_the_key(folder, shared_redis):
    ask = {"model": NAME, "messages": user("Hi")}
    with ScriptedMesh(folder, shared_redis, api_key="secret") as mesh:
        for keys in ({"api_key": "secret"}, {"auth_token": "secret"}):
            assert client(mesh, **keys).messages.count_tokens(**ask).input_tokens == 6
        assert [model.id for model in client(mesh, api_key="secret").models.list()] == [NAME]
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client(mesh, api_key="wrong").messages.count_tokens(**ask)
        assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
