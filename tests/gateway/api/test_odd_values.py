"""Replaces each value of a valid request with invalid ones, and checks that no API fails with a 5xx."""

import json

import pytest

from tests.gateway.agents import CONVERSATION, EVERYTHING, IMAGE_URL, SCHEMA, TOOLS, WEATHER, say
from tests.gateway.conftest import user

pytestmark = pytest.mark.long

ODD = [
    None,
    True,
    -1,
    10**30,
    float("nan"),
    "",
    "half \ud83d",
    "<|eos|>\0",
    [],
    [None],
    [[]],
    {},
    {"\ud83d": {}},
]
SHARED = {"model": "tiny", "user": "a", "metadata": {"user_id": "a"}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
RESULT = {"type": "tool_result", "tool_use_id": "a", "is_error": False}
BODIES = {
    "/v1/chat/completions": {
        "messages": CONVERSATION,
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"mood": "a"},
        "thinking_token_budget": 50,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/completions": {"prompt": ["a"], "stop": ["b"], "structured_outputs": {"choice": ["a"]}},
    "/v1/responses": {
        "instructions": "a",
        "input": [
            *user([{"type": "input_image", "image_url": IMAGE_URL, "detail": "original"}]),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "function", **WEATHER, "strict": True}],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": FORMAT},
        "include": ["a"],
        "stream": True,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *user([{"type": "image", "source": {"type": "url", "url": IMAGE_URL}}]),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}],
            },
            *user([{**RESULT, "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]}]),
        ],
        "tools": [{"name": "weather", "description": "a", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 50},
        "stop_sequences": ["never"],
    },
}


def variants(value):
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in variants(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in variants(item))


@pytest.mark.parametrize("route", BODIES)
def test_no_odd_value_fails_the_server(agent, route):
    say(agent, EVERYTHING[:20])
    body = SHARED | BODIES[route]
    agent.http.post(route, json=body).raise_for_status()
    texts = map(json.dumps, variants(body))
    closing = {"connection": "close"}  # The server would close the connection after a failure.
    statuses = {text: agent.http.post(route, content=text, headers=closing).status_code for text in texts}
    assert [text for text, status in statuses.items() if status not in (200, 400, 404)] == []
