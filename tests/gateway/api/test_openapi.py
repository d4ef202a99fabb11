"""Tests the OpenAPI document against the real replies, and tests CORS and the routing headers."""

import json
import re

import pytest
from pydantic import TypeAdapter

from daybreak_core.sampling_params import PARAMETERS
from gateway.api.http import openapi
from gateway.api.openai.completions.schemas import StreamChunk, UsageChunk
from tests.gateway.conftest import events, user
from tests.gateway.scripted import NAME, ScriptedMesh

GENERATING = {
    "/v1/chat/completions": {"messages": user("Hi"), "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Hi", "echo": True, "logprobs": 1, "return_token_ids": True},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
}
BODIES = GENERATING | {
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def test_every_reply_has_exactly_the_documented_fields(mesh):
    for path, operation in openapi.OPERATIONS.items():
        if operation.reply:
            method = "POST" if operation.body else "GET"
            response = mesh.http.request(method, path.format(name=NAME), json=BODIES.get(path))
            TypeAdapter(operation.reply).validate_python(response.json(), strict=True, extra="forbid")


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_every_chunk_has_exactly_the_declared_fields(mesh, route):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(mesh.http.post(route, json=GENERATING[route] | options))
    assert TypeAdapter(list[StreamChunk]).validate_python(chunks, strict=True, extra="forbid")
    TypeAdapter(UsageChunk).validate_python(last, strict=True, extra="forbid")


def test_the_document_has_the_public_routes_and_says_how_bodies_are_read(mesh):
    document = mesh.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert set(document["paths"]) == set(openapi.OPERATIONS)
    assert set(re.findall(r"#/components/schemas/([^\"]+)", json.dumps(document))) == set(schemas)
    chat = schemas["ChatBody"]["properties"]
    assert chat["n"] == {
        "anyOf": [{"type": "integer", "minimum": 1, "maximum": 256}, {"type": "null"}],
        "default": 1,
    }
    assert [choice["type"] for choice in chat["stop"]["anyOf"]] == ["string", "array", "null"]
    assert chat["top_p"] == {
        "anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "null"}],
        "default": None,
        "description": PARAMETERS["top_p"].description,
    }
    assert chat["best_of"]["enum"] == [1, None]
    operations = {path: operation for path, each in document["paths"].items() for operation in each.values()}
    assert {path for path in operations if "security" not in operations[path]} == {"/health", "/ready"}


@pytest.mark.parametrize("route", GENERATING)
def test_any_optional_field_may_be_null(mesh, route):
    kind = openapi.OPERATIONS[route].body
    nulls = dict.fromkeys([*kind.model_fields, *kind.unsupported_options(), "unknown \ud83d"])
    for fields in ({}, nulls):
        mesh.http.post(route, content=json.dumps(fields | GENERATING[route] | {"seed": 1})).raise_for_status()
    plain, with_nulls = (request.sequence for request in mesh.script.requests("decode"))
    assert (plain.token_ids, plain.sampling) == (with_nulls.token_ids, with_nulls.sampling)


@pytest.mark.parametrize("route", GENERATING)
def test_another_apis_option_is_refused_and_never_ignored(mesh, route):
    known = {name for other in GENERATING for name in openapi.OPERATIONS[other].body.model_fields}
    # `stream_options` is exempt, because the Responses and Messages APIs always stream their usage.
    for name in known - {*openapi.OPERATIONS[route].body.model_fields, "stream_options"}:
        error = mesh.http.post(route, json=GENERATING[route] | {name: "value"}).json()["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


def test_pages_of_the_listed_origins_alone_may_call(mesh, folder, shared_redis):
    def preflight(at, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        return at.http.options(
            "/v1/messages", headers={"origin": origin, "authorization": "", **asked}
        ).headers

    allow, ours = "access-control-allow-origin", "https://chat.test"
    assert allow not in preflight(mesh, ours)
    with ScriptedMesh(folder, shared_redis, allowed_origins=(ours,), api_key="secret") as open_mesh:
        open_mesh.add("decode")
        assert preflight(open_mesh, ours)[allow] == ours
        assert allow not in preflight(open_mesh, "https://other.test")
        for key, status in (("Bearer secret", 200), ("", 401)):
            headers = {"origin": ours, "authorization": key}
            response = open_mesh.http.post(
                "/v1/completions", json={"prompt": "a", "stream": True}, headers=headers
            )
            assert (response.status_code, response.headers[allow]) == (status, ours)
            assert "x-daybreak-route" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_every_reply_names_its_route(mesh, route, stream):
    response = mesh.http.post(route, json=GENERATING[route] | {"stream": stream})
    assert response.headers["x-daybreak-route"] == "split"


def test_each_way_to_name_a_session_leads_to_its_worker(bare_mesh):
    def worker(headers=None, **fields):
        bare_mesh.http.post("/v1/completions", json={"prompt": "a", **fields}, headers=headers)
        return bare_mesh.script.calls[-1][0]

    for _ in range(3):
        bare_mesh.add("decode")
    assert len({worker() for _ in range(30)}) > 1
    for name in "abc":
        chosen = worker({"x-session-id": name}, user="other")
        assert worker(prompt_cache_key=name, user="other") is chosen
        assert worker(user=name) is worker(metadata={"user_id": name}) is chosen
