"""Tests that each string, list and map of each API has a limit, and that exceeding one fails cheaply."""

import json
import tracemalloc

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.reliability.limit_cases import RestCases, compact_json, grpc_cases
from daybreak.v1.inference_pb2 import (
    ChatMessage,
    ContentPart,
    GenerateRequest,
    TokenizeRequest,
    Tool,
    ToolCall,
)
from daybreak_core.errors import RequestError
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.grpc.limits import parse_message
from gateway.api.http.body import Body
from gateway.api.openai.responses.bodies import ResponseBody
from gateway.requests import json_limits
from gateway.requests.json_limits import JsonReader
from tests.gateway.conftest import user

# The largest case that these tests send. The request_limits benchmark sends the larger ones too.
QUICK_SIZE = 5000
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def grpc_refusal(mesh, method, data):
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(mesh.address, options) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(method)(data))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def namespace(name="n", size=1000, **fields):
    functions = [{"type": "function", "name": f"f{i}", "description": "A."} for i in range(size)]
    return {"type": "namespace", "name": name, "tools": functions, **fields}


def deep_tool(depth, values):
    schema = {"enum": [1] * values}
    for _ in range(depth):
        schema = {"items": schema}
    return {"function": {"name": "f", "parameters": schema}}


def is_quick(case):
    return case.kind != "at limit" and case.size <= QUICK_SIZE and "full list" not in case.variant


def test_each_rest_field_is_refused_by_name_when_oversize_or_wrongly_typed(mesh):
    cases = list(RestCases(mesh.http.get("/openapi.json").json()))  # Fails if a field has no limit.
    # Drop duplicates: count_tokens has the body of /v1/messages, and each field needs one case of each kind.
    cases = {
        (case.route.removesuffix("/count_tokens"), case.path, case.kind): case
        for case in cases
        if is_quick(case)
    }
    assert len(cases) > 700
    wrong = []
    for case in cases.values():
        response = mesh.http.post(case.route, content=case.make())
        if response.status_code != 400 or case.field not in response.json()["error"]["message"]:
            wrong.append((str(case), response.text[:200]))
    assert wrong == []


def test_each_grpc_field_is_refused_by_name_when_oversize_or_wrongly_typed(mesh):
    cases = [case for case in grpc_cases() if case.kind != "at limit" and case.size <= 2**16 + 1]
    assert len(cases) > 150
    for case in cases:
        assert f"`{case.path.replace('[]', '[0]')}" in grpc_refusal(mesh, case.route, case.make()), str(case)


@pytest.mark.parametrize(
    ("route", "make", "param"),
    [
        ("/v1/chat/completions", lambda: {"messages": [1] * 1_000_000}, "messages"),
        ("/v1/chat/completions", lambda: {"messages": user("a") * 500_000}, "messages"),
        ("/v1/chat/completions", lambda: {"messages": user("a"), "other": [[]] * 1_000_000}, "other"),
        ("/v1/completions", lambda: {"prompt": "a", "stop_token_ids": [1] * 1_000_000}, "stop_token_ids"),
        ("/v1/completions", lambda: {"prompt": [1] * 5_000_000}, "prompt"),
        ("/v1/completions", lambda: {"prompt": ["a"] * 300_000}, "prompt"),
        ("/v1/completions", lambda: dict.fromkeys(map(str, range(100_000)), 1) | {"prompt": "a"}, None),
        ("/v1/completions", lambda: {"prompt": "a", "other": [1e-300] * 300_000}, "other"),
        ("/tokenize", lambda: {"messages": [call_with(json.dumps({"a": [{}] * 1_000_000}))]}, "messages"),
        (
            "/v1/completions",
            lambda: {"prompt": "a", "guided_json": json.dumps([[]] * 200_000)},
            "guided_json",
        ),
        ("/detokenize", lambda: {"tokens": [None] * 1_000_000}, "tokens[0]"),
        ("/v1/messages", lambda: {"messages": [1] * 1_000_000}, "messages"),
        ("/v1/responses", lambda: {"input": [1] * 1_000_000}, "input"),
        ("/v1/responses", lambda: {"input": "a", "tools": [namespace(description="a " * 100_000)]}, "tools"),
        ("/v1/responses", lambda: {"input": "a", "tools": [namespace("n" * 65_000)]}, "tools"),
        ("/tokenize", lambda: {"messages": user("a"), "tools": [deep_tool(100, 100_000)]}, "tools"),
        ("/v1/completions", lambda: {"prompt": "a" * 300_000, "echo": True, "n": 256}, "echo"),
    ],
)
def test_a_long_list_is_refused_within_the_bound_on_memory(mesh, route, make, param):
    body = json.dumps(make(), separators=(",", ":")).encode()
    tracemalloc.start()  # The gateway runs in this process.
    try:
        response = mesh.http.post(route, content=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert peak < 50e6 + 4 * len(body)


@pytest.mark.parametrize("line", ["a line of a log\n", "\n" * 12, "\\" * 12])
def test_a_huge_text_with_an_emoji_is_refused_before_it_is_decoded(line):
    body = compact_json({"messages": user(line * 2**21 + "🙂")})
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="`content` has over 16,777,216 characters"):
            MessageBody.parse(body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(body)


@quick
@given(st.text('a"\\\né日🙂\ud83d', min_size=20, max_size=200), st.booleans(), st.integers(1, 40))
def test_a_text_at_its_limit_is_never_refused_early(text, is_escaped, slice_bytes):
    data = json.dumps({"a": text, "b": [text, text]}, ensure_ascii=is_escaped).encode(errors="surrogatepass")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(json_limits, "MAX_TEXT_LENGTH", len(text))
        patch.setattr(json_limits, "size_limit", lambda *_: 0)
        assert JsonReader().parse(data) == json.loads(data)


def test_an_image_may_be_longer_than_a_text():
    source = {"type": "base64", "data": "A" * 20 * 2**20}
    body = compact_json({"messages": user(["🙂", {"type": "image", "source": source}])})
    assert MessageBody.parse(body).messages[0].content[1].source.data == source["data"]


def test_the_objects_of_nested_lists_share_a_limit():
    messages = user([{"type": "text", "text": "a"}]) * 16_384
    assert len(MessageBody.parse(compact_json({"messages": messages})).messages) == 16_384
    with pytest.raises(RequestError, match="32,768 messages, parts, calls and tools in all"):
        MessageBody.parse(compact_json({"messages": messages, "tools": [{"name": "f"}]}))


def test_parts_that_are_strings_count_as_objects():
    messages = user(["a"]) * 16_384
    assert len(MessageBody.parse(compact_json({"messages": messages})).messages) == 16_384
    with pytest.raises(RequestError, match="32,768 messages, parts, calls and tools in all"):
        MessageBody.parse(compact_json({"messages": messages, "system": ["a"]}))


def test_grpc_takes_as_many_objects_as_rest():
    request = GenerateRequest(messages=[ChatMessage(role="user", parts=[ContentPart(text="a")])] * 16_384)
    assert parse_message(TokenizeRequest, TokenizeRequest(request=request).SerializeToString())
    request.tools.add(name="f")
    with pytest.raises(RequestError, match="32,768 messages, parts, calls and tools in all"):
        parse_message(GenerateRequest, request.SerializeToString())


def test_functions_in_namespaces_count_as_tools():
    tools = [namespace(name, 512, description="How to use this server. " * 100) for name in "ab"]
    (chat,) = ResponseBody.parse(compact_json({"input": "a", "tools": tools})).to_request().prompts
    assert len(chat.tools) == 1024
    with pytest.raises(RequestError, match=r"too many functions\. Give at most 1,024"):
        ResponseBody.parse(compact_json({"input": "a", "tools": [*tools, {"type": "function", "name": "f"}]}))


def test_an_earlier_calls_name_is_limited_since_its_results_may_repeat_it(mesh):
    for length, status in ((1024, 200), (1025, 400)):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f" * length}}]}
        assert mesh.http.post("/tokenize", json={"messages": [*user("a"), call]}).status_code == status


def test_what_a_long_running_agent_sends_is_within_the_limits():
    properties = {f"field_{i}": {"type": "string", "description": "What it means."} for i in range(12)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [{"name": f"tool_{i}", "description": "Does it.", "input_schema": schema} for i in range(512)]
    call = {"type": "tool_use", "id": "a", "name": "tool_0", "input": {"field_0": "a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Done."}]}
    turns = [{"role": "assistant", "content": [{"type": "text", "text": "Next."}, call]}, *user([result])]
    body = {"messages": [*user("Go."), *turns * 4000], "tools": tools}
    (chat,) = MessageBody.parse(json.dumps(body).encode()).to_request().prompts
    assert (len(chat.messages), len(chat.tools)) == (8001, 512)


def test_a_new_field_is_bounded_with_no_declaration():
    class Later(Body):
        name: str = ""
        table: dict[str, list[str]] | None = None

    for body, param in (
        ({"name": "a" * 65_537}, "name"),
        ({"table": {str(i): [] for i in range(4097)}}, "table"),
        ({"table": {"a": [""] * 4097}}, "table.a"),
        ({"table": {"a": ["a" * 65_537]}}, "table.a[0]"),
    ):
        with pytest.raises(RequestError, match="Give at most") as caught:
            Later.parse(json.dumps(body).encode())
        assert caught.value.param == param
    assert Later.parse(json.dumps({"name": "\ud83d" * 65_536}).encode()).name == "\ud83d" * 65_536


def test_a_limit_counts_characters_over_both_apis(mesh):
    assert mesh.http.post("/v1/completions", json={"prompt": "a", "stop": "日" * 1024}).status_code == 200
    assert mesh.client.generate("a", stop="日" * 1024).text == "Hello there"
    assert mesh.http.post("/v1/completions", json={"prompt": "a", "stop": "日" * 1025}).status_code == 400
    data = GenerateRequest(prompt="a", stop=["日" * 1025]).SerializeToString()
    assert "Give at most 1,024" in grpc_refusal(mesh, "/daybreak.v1.Inference/Generate", data)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: GenerateRequest(
                messages=[
                    ChatMessage(role="a", content="a", name="a", tool_calls=[ToolCall(id="a", name="a")])
                ]
                * 16_000
            ),
            "fields in all",
        ),
        (
            lambda: GenerateRequest(messages=[ChatMessage(parts=[ContentPart(text="a")] * 4000)] * 10),
            "32,768 messages, parts, calls and tools in all",
        ),
        (
            lambda: GenerateRequest(
                messages=[ChatMessage(role="user")],
                tools=[Tool(name="a", parameters=json.dumps({"enum": [[]] * 50_000}))] * 3,
            ),
            "`tools[2].parameters` is not valid. A request may have 1,179,648 JSON values",
        ),
    ],
)
def test_the_parts_of_a_grpc_request_share_its_limits(mesh, make, reason):
    assert reason in grpc_refusal(mesh, "/daybreak.v1.Inference/Generate", make().SerializeToString())


def test_a_message_sent_in_pieces_is_limited_as_a_whole():
    piece = TokenizeRequest(request=GenerateRequest(stop=["a"] * 40)).SerializeToString()
    assert len(parse_message(TokenizeRequest, piece).request.stop) == 40
    with pytest.raises(RequestError, match=r"`request\.stop` is not valid"):
        parse_message(TokenizeRequest, piece * 2)


@quick
@given(st.integers(0, 60), st.binary(max_size=3))
def test_damaged_protobuf_is_parsed_as_protobuf_does_or_refused(place, damage):
    message = ChatMessage(role="user", parts=[ContentPart(text="é")])
    request = GenerateRequest(messages=[message], top_p=0.5, seed=-1, logit_bias={1: 2}, stop_token_ids=[300])
    whole = request.SerializeToString()
    assert parse_message(GenerateRequest, whole) == request
    data = whole[:place] + damage + whole[place + 1 :]
    try:
        parsed = parse_message(GenerateRequest, data)
    except RequestError:
        return
    assert parsed.SerializeToString() == GenerateRequest.FromString(data).SerializeToString()


def weight(value):
    """Return how much a parsed JSON value counts towards MAX_VALUES, by the documented rule."""
    if isinstance(value, list | dict):
        items = [*map(weight, value)] if isinstance(value, list) else [5 + weight(v) for v in value.values()]
        return 8 + sum(items) + max(len(items) - 1, 0)
    return 2 if isinstance(value, str) else 0


TRICKY = st.text('[]{}",:\\é', max_size=8)
VALUES = st.recursive(
    TRICKY | st.integers(-(10**14), 10**14) | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner),
)


@quick
@given(VALUES, st.integers(1, 20))
def test_values_are_counted_outside_strings_wherever_a_slice_ends(value, slice_bytes):
    data = json.dumps(value, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(json_limits, "MAX_VALUES", weight(value))
        assert JsonReader().parse(data) == value
        patch.setattr(json_limits, "MAX_VALUES", weight(value) - 1)
        with pytest.raises(RequestError, match="JSON values"):
            JsonReader().parse(data)


@pytest.mark.parametrize("slice_bytes", [1, 3, 100])
def test_depths_are_added_up_wherever_a_slice_ends(monkeypatch, slice_bytes):
    data = b'{"a,": [1, 2, [3, 4]], "b": 5}'  # Its brackets add 9, and its commas 8.
    monkeypatch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(json_limits, "MAX_SUMMED_DEPTH", 17)
    assert JsonReader().parse(data) == json.loads(data)
    monkeypatch.setattr(json_limits, "MAX_SUMMED_DEPTH", 16)
    with pytest.raises(RequestError, match="depths"):
        JsonReader().parse(data)


@quick
@given(st.integers(126, 130), TRICKY, st.sampled_from(["utf-8", "utf-8-sig"]))
def test_nesting_is_measured_outside_strings(depth, text, encoding):
    value = text * 40
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    data = json.dumps(value, ensure_ascii=False).encode(encoding)
    if depth <= 128:
        assert JsonReader().parse(data) == value
    else:
        with pytest.raises(RequestError, match="nested more than 128"):
            JsonReader().parse(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b'{"seed": ' + b"9" * 513 + b"}", "more than 512 digits"),
        ('{"prompt": "a"}'.encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_body_that_cannot_be_read_gets_the_reason(mesh, data, reason):
    assert reason in mesh.http.post("/v1/completions", content=data).json()["error"]["message"]
