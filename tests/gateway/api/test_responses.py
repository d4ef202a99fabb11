"""Tests /v1/responses against the types and the stream accumulator of OpenAI's client."""

import grpc
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from gateway.api.openai.responses.schemas import ResponseObject
from tests.gateway.agents import (
    CLOCK,
    CONVERSATION,
    EVERYTHING,
    IMAGE_URL,
    PARIS,
    SCHEMA,
    TOOLS,
    WEATHER,
    named_events,
    outline,
    say,
    work_of,
    work_of_chat,
)
from tests.gateway.conftest import user
from tests.gateway.scripted import CACHED_TOKENS, NAME

ROUTE = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **tool} for tool in (WEATHER, CLOCK)]
ASK = {"model": NAME, "input": "Hi", "tools": FLAT_TOOLS}
EVENT = TypeAdapter(ResponseStreamEvent)


def checked_events(mesh, **fields):
    events = named_events(mesh.http.post(ROUTE, json=ASK | {"stream": True} | fields))
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    return events


def without_ids(items):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in items]


def test_a_whole_response(agent):
    say(agent, EVERYTHING)
    body = agent.http.post(ROUTE, json=ASK | {"store": True, "metadata": {"a": "b"}}).json()
    TypeAdapter(ResponseObject).validate_python(body, extra="forbid")
    response = Response.model_validate(body)
    thought, _, *calls = response.output
    assert (response.status, response.output_text, thought.content[0].text) == (
        "completed",
        "One moment.",
        "Hmm é.",
    )
    assert [(call.name, call.arguments) for call in calls] == [("weather", PARIS), ("clock", "{}")]
    assert (response.store, response.metadata) == (False, {"a": "b"})
    usage = response.usage
    assert usage.input_tokens == agent.script.last_sequence.prompt_length
    assert (usage.output_tokens, usage.input_tokens_details.cached_tokens) == (
        len(agent.script.tokens),
        CACHED_TOKENS,
    )


def test_events_come_in_order_and_build_the_whole_response(agent):
    def item(kind):
        steps = [f"{kind}.delta", f"{kind}.done"]
        steps = steps if "call" in kind else ["content_part.added", *steps, "content_part.done"]
        return ["output_item.added", *steps, "output_item.done"]

    say(agent, EVERYTHING)
    events = checked_events(agent)
    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments") * 2]
    assert outline(events) == [f"response.{name}" for name in ("created", "in_progress", *items, "completed")]
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert without_ids(output) == without_ids(agent.http.post(ROUTE, json=ASK).json()["output"])
    pieces = [[e.get("delta", "") for e in events if e.get("item_id") == each["id"]] for each in output]
    assert list(map("".join, pieces)) == ["Hmm é.", "One moment.", PARIS, "{}"]


def test_the_clients_stream_gives_items_that_can_be_sent_back(agent):
    say(agent, EVERYTHING)
    with agent.openai.responses.stream(**ASK) as stream:
        output = stream.get_final_response().output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "42"} for call in output[2:]
    ]
    agent.openai.responses.create(**ASK | {"input": [*user("Hi"), *output, *results]})
    prompt = agent.client.detokenize(agent.script.last_sequence.token_ids)
    assert all(text in prompt for text in ("Hmm é.", "One moment.", PARIS, "42"))


def test_functions_in_a_namespace(agent):
    say(agent, EVERYTHING.replace('"weather"', '"sky.weather"'))
    ask = ASK | {
        "tools": [
            {"type": "namespace", "name": "sky", "description": "Up.", "tools": FLAT_TOOLS[:1]},
            FLAT_TOOLS[1],
        ]
    }
    calls = agent.openai.responses.create(**ask).output[2:]
    assert [(call.namespace, call.name) for call in calls] == [("sky", "weather"), (None, "clock")]
    agent.openai.responses.create(**ask | {"input": [*calls, *user("So?")]})
    assert agent.client.detokenize(agent.script.last_sequence.token_ids).count('"sky.weather"') == 2


def test_a_structured_response(agent):
    class Place(BaseModel):
        city: str

    say(agent, PARIS)
    with agent.openai.responses.stream(model=NAME, input="Hi", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Paris")


def test_a_conversation_gives_workers_the_same_work_as_a_chat(agent):
    image = {"type": "input_image", "image_url": IMAGE_URL}
    items = [
        {"role": "user", "type": None, "content": [image, {"type": "input_text", "text": "Here?"}]},
        {"type": "reasoning", "id": "rs", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": PARIS},
        {"type": "function_call", "call_id": "b", "name": "clock", "arguments": "{}", "status": None},
        {"type": "function_call_output", "call_id": "a", "output": ["Rain", image]},
        {"type": "function_call_output", "call_id": "b", "output": "Error: stopped"},
        {"role": "user", "content": "So?"},
    ]
    work = work_of(agent, ROUTE, instructions="Be brief.", input=items, tools=FLAT_TOOLS)
    assert work == work_of_chat(agent, messages=CONVERSATION, tools=TOOLS)


@pytest.mark.parametrize(
    ("own", "in_a_chat"),
    [
        ({"max_output_tokens": 3, "top_p": 0.5}, {"max_tokens": 3, "top_p": 0.5}),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, {"reasoning_effort": "none"}),
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": {"type": "function", "name": "clock"}}, {"tool_choice": TOOLS[1]}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": FLAT_TOOLS[1:]}},
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": TOOLS[1:]},
                }
            },
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"guided_json": SCHEMA},
        ),
        (
            {
                "include": ["reasoning.encrypted_content"],
                "truncation": "disabled",
                "previous_response_id": None,
            },
            {},
        ),
    ],
)
def test_options_give_workers_the_same_work_as_in_a_chat(agent, own, in_a_chat):
    assert work_of(agent, ROUTE, **ASK, **own) == work_of_chat(
        agent, messages=user("Hi"), tools=TOOLS, **in_a_chat
    )
    Response.model_validate(agent.http.post(ROUTE, json=ASK | own).json())


def test_a_response_that_is_truncated(agent):
    say(agent, EVERYTHING)
    last = checked_events(agent, max_output_tokens=EVERYTHING.index("ris"))[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
    assert checked_events(agent, max_output_tokens=0)[-1]["response"]["output"] == []


def test_a_failure_in_a_stream(agent):
    agent.script.faults["decode"] = [(3, grpc.StatusCode.INTERNAL)] * 2
    *_, error, failed = checked_events(agent)
    assert (error["type"], failed["response"]["error"]["code"]) == ("error", "server_error")
    with pytest.raises(openai.APIError, match="as scripted"):
        list(agent.openai.responses.create(**ASK, stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference", "`store`"),
        ({"background": True}, "background", "does not implement"),
        ({"truncation": "auto"}, "truncation", "does not implement"),
        ({"n": 2}, "n", "does not implement"),
        ({"messages": user("Hi")}, "messages", "Give `input`"),
        ({"include": ["message.output_text.logprobs"]}, "message.output_text.logprobs", "chat/completions"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "the type 'web_search'. Turn it off"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "computer_call"),
        ({"input": user([{"type": "input_file"}])}, "input[0].message.content[0]", "input_file"),
        ({"input": []}, "input", "`input` is empty"),
        ({"max_output_tokens": -1}, "max_output_tokens", "`max_output_tokens` is -1"),
    ],
)
def test_errors_name_this_apis_fields(agent, fields, param, hint):
    error = agent.http.post(ROUTE, json=ASK | fields).json()["error"]
    assert (error["param"], hint in error["message"], agent.script.calls) == (param, True, []), error
