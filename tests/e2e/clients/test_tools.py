"""Tests tool calling and structured output with a real model."""

import json

import jsonschema
import pytest

import daybreak
from benchmarks.serving.structured import survives_its_worker
from testkit.mesh.processes import GRANITE
from testkit.schemas import SCHEMAS

pytestmark = pytest.mark.long

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TIME = {"name": "get_time", "description": "Get the time of day."}
QUESTION = [{"role": "user", "content": "What's the weather in Paris and in Rome?"}]


@pytest.fixture(scope="module")
def mesh(start_mesh):
    with start_mesh(GRANITE, "--speculative-config", '{"method": "ngram"}') as mesh:
        yield mesh


@pytest.fixture
def client(mesh):
    with daybreak.Client(mesh.grpc_address) as client:
        yield client


def calls_of(reply):
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("strict", [False, True])
def test_granite_completes_a_tool_loop_without_being_forced(client, strict):
    options = {"tools": [WEATHER | {"strict": strict}, TIME], "temperature": 0, "max_tokens": 128}
    first = client.chat(QUESTION, **options)
    assert calls_of(first) == [("get_weather", {"city": city}) for city in ("Paris", "Rome")]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"{call.arguments}: {degrees} degrees"}
        for call, degrees in zip(first.tool_calls, (21, 29), strict=True)
    ]
    second = client.chat([*QUESTION, first.message, *results], **options)
    assert second.finish_reason == "stop" and "21" in second.text and "29" in second.text


def test_tool_choice_forces_a_call_that_the_model_would_not_make(client):
    options = {"tool_choice": "required", "allowed_tools": ["get_time"], "parallel_tool_calls": False}
    assert calls_of(client.chat(QUESTION, tools=[WEATHER, TIME], **options)) == [("get_time", {})]


def test_each_choice_fits_the_schema(client):
    reply = client.chat("Invent an order.", output_format={"json_schema": SCHEMAS["order"]}, n=4, seed=0)
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.text), SCHEMAS["order"])


def test_structured_output_survives_a_decode_worker_failure(mesh, client):
    assert survives_its_worker(mesh, client)
