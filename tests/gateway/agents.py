"""Provides one conversation with reasoning and tool calls, for each API's tests to send in its format."""

import json

from tests.gateway.conftest import image_part, png
from tests.gateway.scripted import EOS

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather.", "parameters": SCHEMA}
CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, CLOCK)]
IMAGE_URL = image_part(png())["image_url"]["url"]
PARIS = '{"city": "Paris"}'
EVERYTHING = (
    "<think>Hmm é.</think>One moment."
    f'<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [image_part(png()), "Here?"]},
    {
        "role": "assistant",
        "reasoning": "Hmm.",
        "content": "One moment.",
        "tool_calls": [
            {"id": "a", "function": {"name": "weather", "arguments": PARIS}},
            {"id": "b", "function": {"name": "clock"}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": ["Rain", image_part(png())]},
    {"role": "tool", "tool_call_id": "b", "content": "Error: stopped"},
    {"role": "user", "content": "So?"},
]


def say(mesh, text):
    mesh.script.tokens = [*text.encode(), EOS]


def work_of(mesh, route, **fields):
    """Return what the workers were asked for by a request."""
    response = mesh.http.post(route, json={"seed": 1, **fields})
    assert response.status_code == 200, response.text
    sequence = mesh.script.last_sequence
    return list(sequence.token_ids), list(sequence.images), sequence.sampling


def work_of_chat(mesh, **fields):
    return work_of(mesh, "/v1/chat/completions", **fields)


def named_events(response):
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def outline(events):
    """Return the events' types, with each run of delta events reduced to one."""
    types = [event["type"] for event in events]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]
