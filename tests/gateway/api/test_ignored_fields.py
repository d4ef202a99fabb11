"""Tests that no field is silently ignored: other servers' options and misplaced text work or are errors."""

import json

import pytest

import daybreak
from daybreak.v1.inference_pb2 import GenerateRequest, OutputFormat
from daybreak_core.errors import RequestError
from gateway.api.grpc.messages import read_request
from gateway.api.openai.completions.bodies import CompletionBody
from tests.gateway.conftest import image_part, png, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "required": ["a"]}


def calling(function, **fields):
    return [*user("a"), {"role": "assistant", "tool_calls": [{"function": function}], **fields}, *user("a")]


def prompt_of(mesh, **body):
    mesh.http.post(CHAT, json=body).raise_for_status()
    return list(mesh.script.last_sequence.token_ids)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {"messages": [{"role": "user", "text": "Why?"}]}, "messages[0].content"),
        (CHAT, {"messages": [*user("a"), {"role": "system", "tool_calls": []}]}, "messages[1].content"),
        (CHAT, {"messages": [*user("a"), {"role": "assistant", "value": "b"}]}, "messages[1].content"),
        (CHAT, {"messages": [{"role": "tool", "output": "b"}]}, "messages[0].content"),
        (CHAT, {"messages": user([{"type": "text", "content": "Why?"}])}, "messages[0].content[0].text"),
        (CHAT, {"messages": [{"role": "user", "content": None, "text": "Why?"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": "", "text": "Why?"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "refusal": "", "text": "Why?"}]}, "messages[0].content"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "reasoning_content": "", "text": "a"}]},
            "messages[0].content",
        ),
        (CHAT, {"messages": [{"role": "assistant", "reasoning": "Hm.", "text": "a"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "tool", "content": None, "result": "42"}]}, "messages[0].content"),
        (CHAT, {"messages": user([{"text": "", "content": "Why?"}])}, "messages[0].content[0].text"),
        (
            MESSAGES,
            {"messages": user([{"type": "tool_result", "output": "42"}])},
            "messages[0].content[0].tool_result.content",
        ),
        (
            MESSAGES,
            {"messages": user([{"type": "thinking", "text": "Hm."}])},
            "messages[0].content[0].thinking.thinking",
        ),
        (RESPONSES, {"input": [{"type": "reasoning", "text": "Hm."}]}, "input[0].reasoning.content"),
        ("/tokenize", {"messages": user("a"), "system": "Be brief."}, "system"),
        ("/tokenize", {"messages": user("a"), "images": ["abc"]}, "images"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "messages[0].content"),
        (MESSAGES, {"messages": [{"role": "user", "text": "Why?"}]}, "messages[0].content"),
        (MESSAGES, {"messages": user("a"), "system": [{"type": "text", "content": "b"}]}, "system[0].text"),
        (RESPONSES, {"input": [{"role": "user", "text": "Why?"}]}, "input[0].message.content"),
        (
            RESPONSES,
            {"input": [{"type": "function_call_output", "content": "a"}]},
            "input[0].function_call_output.output",
        ),
    ],
)
def test_text_under_a_wrong_name_is_refused(mesh, route, body, param):
    response = mesh.http.post(route, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


def test_the_python_client_refuses_a_message_with_no_content(mesh):
    with pytest.raises(daybreak.InvalidRequestError, match=r"messages\[0\]\.content"):
        mesh.client.chat([{"role": "user"}])


def test_an_assistants_refusal_is_its_text(mesh):
    refusal, plain = (
        [*user("a"), {"role": "assistant", key: "No."}, *user("b")] for key in ("refusal", "content")
    )
    assert prompt_of(mesh, messages=refusal) == prompt_of(mesh, messages=plain)


def test_enable_thinking_is_the_templates_switch(agent):
    switched = prompt_of(agent, messages=user("a"), chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(agent, messages=user("a"), enable_thinking=False) == switched
    assert prompt_of(agent, messages=user("a"), think=False) == switched
    assert prompt_of(agent, messages=user("a")) != switched


def test_do_sample_false_is_greedy_and_a_repeated_field_is_accepted(mesh):
    prompt_of(mesh, messages=user("a"), do_sample=False, max_tokens=3, max_new_tokens=3)
    sampling = mesh.script.last_sequence.sampling
    assert (sampling.temperature, sampling.max_tokens) == (0, 3)


@pytest.mark.parametrize("mark", ["partial", "prefix"])
def test_a_marked_last_message_is_continued(mesh, mark):
    begun = {"role": "assistant", "content": "Because"}
    continued = prompt_of(mesh, messages=[*user("Why?"), begun], continue_final_message=True)
    assert bytes(continued[-7:]) == b"Because"
    assert prompt_of(mesh, messages=[*user("Why?"), begun | {mark: True}]) == continued
    earlier = prompt_of(mesh, messages=[begun | {mark: True}, *user("So?")])
    assert earlier == prompt_of(mesh, messages=[begun, *user("So?")])


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("lora", [{"id": 0, "scale": 1}], []),
        ("lora_path", "adapter", ""),
        ("max_new_tokens", 5, None),
        ("regex", "a+", None),
        ("thinking_budget", 10, -1),
        ("options", {"temperature": 0}, {}),
        ("extra_body", {"top_k": 1}, {}),
        ("parameters", {"max_new_tokens": 2}, {}),
        ("images", ["abc"], []),
        ("image_data", "abc", ""),
        ("max_length", 2, None),
        ("stop_strings", ["a"], []),
        ("eos_token_id", 3, []),
        ("sequence_bias", [[[1], 2.0]], []),
        ("typ_p", 0.2, 1.0),
        ("guided_decoding", {"choice": ["a"]}, {}),
    ],
)
def test_another_servers_option_is_refused_unless_its_value_is_neutral(mesh, name, value, neutral):
    for route, body in ((CHAT, {"messages": user("a")}), ("/v1/completions", {"prompt": "a"})):
        assert mesh.http.post(route, json=body | {name: neutral}).status_code == 200
        error = mesh.http.post(route, json=body | {name: value}).json()["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("route", "body", "remedy"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["abc"]}]}, "`image_url`"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]}, "`parameters`"),
        (MESSAGES, {"tools": [{"name": "f", "parameters": {"type": "object"}}]}, "`input_schema`"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "image": "abc"}]}, "`image_url`"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "image_url": "abc"}]}, "`content`"),
        (MESSAGES, {"messages": [{"role": "user", "content": "a", "images": ["abc"]}]}, "`image` block"),
        (CHAT, {"tools": [{"function": {"name": "f"}, "parameters": SCHEMA}]}, "`function.parameters`"),
        (MESSAGES, {"messages": user([{"type": "tool_use", "name": "f", "args": {"a": 1}}])}, "`input`"),
        (CHAT, {"chat_template_kwargs": {"continue_final_message": True}}, "in the request itself"),
        (CHAT, {"structured_outputs": {"json_schema": SCHEMA}}, "Give `json`,"),
        (CHAT, {"structured_outputs": {"choices": ["a"]}}, "`choice`"),
        (CHAT, {"response_format": {"type": "text", "json_schema": {"schema": SCHEMA}}}, "type json_schema"),
        (CHAT, {"response_format": {"type": "json_object", "value": SCHEMA}}, "`schema`"),
        (MESSAGES, {"output_config": {"schema": SCHEMA}}, "`format`"),
        (
            MESSAGES,
            {"output_format": {"type": "json_object"}, "output_config": {"format": {"type": "text"}}},
            "Give one",
        ),
        (MESSAGES, {"enable_thinking": False}, "`thinking`"),
        (MESSAGES, {"stop_strings": ["a"]}, "`stop_sequences`"),
        (RESPONSES, {"messages": None, "input": "a", "max_length": 2}, "`max_output_tokens`"),
        (RESPONSES, {"messages": None, "input": "a", "n_predict": 2}, "`max_output_tokens`"),
        (CHAT, {"messages": [{"role": "user", "content": "", "parts": [{"text": "a"}]}]}, "under `parts`"),
        (CHAT, {"messages": calling({"name": "f", "arguments": "{}", "args": {"a": 1}})}, "`arguments`"),
        (CHAT, {"messages": user([{"text": "a", "image": "abc"}])}, "`image_url` part"),
        (MESSAGES, {"messages": user([{"type": "text", "text": "a", "image": "abc"}])}, "`image` block"),
        (MESSAGES, {"messages": user([{"type": "tool_result", "images": ["abc"]}])}, "`image` block"),
        (
            RESPONSES,
            {"messages": None, "input": user([{"type": "input_text", "text": "a", "image_url": "abc"}])},
            "`input_image` part",
        ),
    ],
)
def test_another_apis_field_name_is_refused_with_this_apis_name(agent, route, body, remedy):
    response = agent.http.post(route, json={"messages": user("a")} | body)
    assert response.status_code == 400
    assert remedy in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": [*user(""), *user(None), {"role": "user", "content": "", "text": ""}]}),
        (CHAT, {"messages": [{"role": "user", "content": "a", "parts": [{"text": "a"}], "files": [{}]}]}),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": SCHEMA}, "parameters": SCHEMA}]}),
        (CHAT, {"structured_outputs": {"disable_fallback": True, "_backend": "guidance", "choices": None}}),
        (CHAT, {"chat_template_kwargs": {"continue_final_message": False}}),
        (CHAT, {"messages": calling({"name": "f"}, content="", parts=[{"type": "step-start"}])}),
        (CHAT, {"messages": [{"role": "user", "content": "", "parts": [{"type": "text", "text": ""}]}]}),
        (CHAT, {"stop": ["x"], "stop_sequence": "x"}),
        (MESSAGES, {"stop_sequences": ["x"], "stop_strings": ["x"]}),
        (MESSAGES, {"messages": user([{"type": "tool_result", "tool_use_id": "1"}])}),
        (
            MESSAGES,
            {
                "messages": [
                    {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "a"}]},
                    *user("a"),
                ]
            },
        ),
    ],
)
def test_a_field_that_loses_nothing_is_accepted(agent, route, body):
    agent.http.post(route, json={"messages": user("a")} | body).raise_for_status()


def test_text_beside_an_image_or_beside_empty_content_reaches_the_model(mesh):
    image = image_part(png())
    assert prompt_of(mesh, messages=user([image | {"text": "a"}])) == prompt_of(
        mesh, messages=user(["a", image])
    )
    refusal, plain = ([{"role": "assistant", "content": "", key: "No."}] for key in ("refusal", "content"))
    assert prompt_of(mesh, messages=refusal) == prompt_of(mesh, messages=plain)


def test_a_description_beside_a_tools_function_is_the_functions(agent):
    fields = {"description": "Tells the time."}
    beside, inside = {"function": {"name": "f"}, **fields}, {"function": {"name": "f", **fields}}
    assert prompt_of(agent, messages=user("a"), tools=[beside]) == prompt_of(
        agent, messages=user("a"), tools=[inside]
    )


@pytest.mark.parametrize(
    "given",
    [
        {"name": "a", "strict": True, "schema": SCHEMA},
        {"json_schema": {"name": "a", "schema": SCHEMA}},
        {"name": "a", "description": "A.", "parameters": SCHEMA},
        {"name": "a", "inputSchema": SCHEMA},
        {"type": None, "schema": SCHEMA},
        {"type": "function", "function": {"name": "a", "parameters": SCHEMA}},
        {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "schema": SCHEMA},
        {"name": "a", "schema": json.dumps(SCHEMA)},
        json.dumps({"name": "a", "schema": SCHEMA}),
        "\ufeff" + json.dumps(SCHEMA),
    ],
)
def test_a_schema_is_taken_out_of_its_wrapper_or_its_text(given):
    for fields in (
        {"json_schema": given},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": given}}},
    ):
        request = CompletionBody.parse(json.dumps({"prompt": "a"} | fields).encode()).to_request()
        assert request.output_format.value == SCHEMA
    output = OutputFormat(json_schema=given if isinstance(given, str) else json.dumps(given))
    assert read_request(GenerateRequest(prompt="a", output_format=output)).output_format.value == SCHEMA


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"type": "function", "function": {"parameters": SCHEMA, "required": ["a"]}}, "under `parameters`"),
        ({"name": "a", "inputSchema": SCHEMA, "annotations": {}}, "under `inputSchema`"),
        ({"type": "array", "schema": SCHEMA}, "under `schema`"),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, "has no schema"),
        ({"type": "function", "function": {"name": "a", "description": "A."}}, "has no schema"),
    ],
)
def test_a_faulty_wrapper_is_refused_and_not_taken_for_a_schema(given, cause):
    with pytest.raises(RequestError, match=cause):
        CompletionBody.parse(json.dumps({"prompt": "a", "json_schema": given}).encode()).to_request()


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"description": "Any value."},
        {"type": "object", "properties": {"schema": SCHEMA, "name": {}}, "parameters": {"x": 1}},
        {"type": "array", "items": SCHEMA, "schema": "draft-07"},
    ],
)
def test_a_schema_that_only_resembles_a_wrapper_is_kept(schema):
    for given in (schema, {"name": "a", "schema": schema}):
        request = CompletionBody.parse(
            json.dumps({"prompt": "a", "json_schema": given}).encode()
        ).to_request()
        assert request.output_format.value == schema


@pytest.mark.parametrize(
    "result", [0, False, [0], {"success": False}, {"type": "error"}, [{"type": "error"}]]
)
def test_a_misplaced_tool_result_is_refused_whatever_it_holds(agent, result):
    for route, messages in (
        (CHAT, [*user("a"), {"role": "tool", "tool_call_id": "1", "content": None, "result": result}]),
        (MESSAGES, user([{"type": "tool_result", "tool_use_id": "1", "result": result}])),
    ):
        response = agent.http.post(route, json={"messages": messages, "max_tokens": 1})
        assert response.status_code == 400
        assert "under `result`" in response.text


def test_an_empty_schema_text_is_refused_as_missing():
    with pytest.raises(RequestError, match="has no schema"):
        read_request(GenerateRequest(prompt="a", output_format=OutputFormat(json_schema="")))
