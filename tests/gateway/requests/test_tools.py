"""Tests tool calls, reasoning and structured output through a gateway, over both gRPC and REST."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import daybreak
import gateway.requests.grammars
from gateway.admission.tenant_limiter import THREADS
from testkit.checkpoints.common import CHAT_TEMPLATE
from testkit.schemas import SCHEMAS
from tests.daybreak_cli.commands.test_chat import chat
from tests.gateway.conftest import image_part, png, user
from tests.gateway.scripted import EOS, NAME, Script, ScriptedMesh, resume, until

FIND = {"name": "find", "description": "Finds.", "parameters": SCHEMAS["person"]}
TOOLS = [{"type": "function", "function": function} for function in (FIND, {"name": "now"})]
REPLY = (
    '<think>Hm.</think>Wait.\n<tool_call>\n{"name": "find", "arguments": {"name": "Zoë", "age": 3}}\n'
    '</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
CALLS = [("find", '{"name": "Zoë", "age": 3}'), ("now", "{}")]
SWITCH = "{{ mood }}{% if enable_thinking is false and not stubborn %}</think>{% endif %}"
SLOW = {"type": "object", "patternProperties": {f"^a{i}_(a|b)*a(a|b){{12}}$": {} for i in range(1500)}}
DEEP = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)}}


@pytest.fixture(scope="module")
def thinking_mesh(folder, shared_redis, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(CHAT_TEMPLATE + SWITCH)
    with ScriptedMesh(folder, shared_redis, chat_template=template) as mesh:
        for role in ("vision", "decode"):
            mesh.add(role)
        yield mesh


@pytest.fixture
def mesh(thinking_mesh):
    thinking_mesh.script = Script([*REPLY.encode(), EOS])
    yield thinking_mesh
    until(lambda: not thinking_mesh.open_calls())


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_grpc_and_rest_read_a_reply_alike(mesh):
    reply = mesh.client.chat("Hi", tools=[FIND, TOOLS[1]], seed=1)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", "Wait.", CALLS)
    assert (reply.finish_reason, reply.usage.reasoning_tokens) == ("tool_calls", len("<think>Hm.</think>"))
    (choice,) = mesh.openai.chat.completions.create(
        model=NAME, messages=user("Hi"), tools=TOOLS, seed=1
    ).choices
    over_rest = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert over_rest == [(call.id, call.name, call.arguments) for call in reply.tool_calls]
    assert not mesh.script.last_sequence.sampling.grammar


def test_a_second_turn_gives_the_same_prompt_as_over_rest(mesh):
    first = mesh.client.chat("Hi", tools=TOOLS, seed=1)
    one, two = (call.id for call in first.tool_calls)
    url = image_part(png("blue"))["image_url"]["url"]
    results = [
        {"role": "tool", "tool_call_id": one, "content": ["Seen.", daybreak.Image(png())]},
        {"role": "tool", "tool_call_id": two, "content": [daybreak.Image(url)]},
    ]
    options = {"tools": TOOLS, "seed": 1, "chat_template_kwargs": {"mood": "calm"}}
    second = mesh.client.chat([*user("Hi"), first.message, *results], **options)
    assert len({one, two, *(call.id for call in second.tool_calls)}) == 4
    over_grpc = mesh.script.last_sequence
    calls = [{"id": call.id, "function": vars(call)} for call in first.tool_calls]
    results[0]["content"][1], results[1]["content"][0] = image_part(png()), image_part(png("blue"))
    messages = [*user("Hi"), first.message | {"tool_calls": calls}, *results]
    mesh.http.post("/v1/chat/completions", json={"messages": messages} | options).raise_for_status()
    over_rest = mesh.script.last_sequence
    assert (over_grpc.token_ids, over_grpc.images) == (over_rest.token_ids, over_rest.images)
    prompt = mesh.client.detokenize(over_grpc.token_ids)
    assert len(over_grpc.images) == 2 and CALLS[0][1] in prompt and prompt.endswith("calm")


def test_a_resumed_stream_has_the_same_deltas_and_ids(mesh):
    request_id = mesh.client.chat("Hi", tools=TOOLS, resumable=True).request_id
    whole = resume(mesh, request_id)
    for offset in range(0, len(REPLY), 23):
        assert resume(mesh, request_id, offsets=[offset]) == whole[offset:]
    assert sum(bool(call.id) for response in whole for call in response.tool_calls) == 2


def test_generation_stops_after_one_call_if_parallel_calls_are_off(mesh):
    mesh.script.hangs = {"decode": len(REPLY) - 5}
    reply = mesh.client.chat("Hi", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(reply), reply.finish_reason) == (CALLS[:1], "tool_calls")


def test_no_calls_without_tools_and_no_reasoning_outside_a_chat(mesh):
    reply = mesh.client.chat("Hi", tools=TOOLS, tool_choice="none", stop="now")
    assert (reply.tool_calls, reply.choices[0].stop_string) == ([], "now")
    assert mesh.script.last_sequence.token_ids == mesh.client.tokenize(user("Hi"))
    assert mesh.client.generate("Hi").text == REPLY


@pytest.mark.parametrize(
    ("options", "end", "budget"),
    [
        ({"reasoning_effort": "high"}, "<|assistant|>", None),
        ({"max_reasoning_tokens": 5}, "<|assistant|>", 5),
        ({"reasoning_effort": "none"}, "</think>", None),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, "</think>", None),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"stubborn": True}}, "<|assistant|>", 0),
    ],
)
def test_reasoning_is_turned_off_by_the_template_or_else_by_the_worker(mesh, options, end, budget):
    mesh.client.chat("Hi", max_tokens=1, **options)
    sequence = mesh.script.last_sequence
    assert mesh.client.detokenize(sequence.token_ids).endswith(end)
    sampling = sequence.sampling
    assert (sampling.reasoning_budget.tokens if sampling.HasField("reasoning_budget") else None) == budget


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"output_format": {"json_object": True}}, "object"),
        ({"output_format": {"json_schema": SCHEMAS["order"]}}, "product"),
        ({"output_format": {"choice": ["yes", "no"]}}, "yes"),
        ({"tools": TOOLS, "tool_choice": "required"}, "nickname"),
        ({"tools": [FIND | {"strict": True}]}, "nickname"),
        ({"tools": TOOLS, "allowed_tools": ["now"]}, "now"),
    ],
)
def test_workers_get_a_grammar(mesh, options, expected):
    mesh.client.chat("Hi", max_tokens=1, **options)
    assert expected in mesh.script.last_sequence.sampling.grammar


def schema(**properties):
    return {"output_format": {"json_schema": {"type": "object", "properties": {"fine": {}} | properties}}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (schema(a={"type": "array", "uniqueItems": True}), '"a": {"uniqueItems"'),
        (schema(a={"type": "string", "pattern": "(?=a)"}), '"pattern"'),
        (schema(a={"type": "text"}), '"type": "text"'),
        (schema(a={"$ref": "#/absent"}), '"$ref"'),
        (schema(a={"minimum": float("nan")}), "not finite"),
        (schema(a=3), '"a": 3'),
        ({"output_format": {"json_schema": {"$ref": "#"}}}, "no text can match"),
        ({"output_format": {"json_schema": DEEP}}, "`$ref`"),
        ({"output_format": {"regex": "a" * 2**20}}, "1,048,576 bytes"),
        ({"output_format": {"json_schema": "{"}}, "output_format.json_schema"),
        ({"output_format": {"regex": "("}}, "output_format.regex"),
        ({"output_format": {"regex": "a\\"}}, "half an escape"),
        ({"output_format": {"grammar": "nonsense"}}, "neither Lark nor GBNF"),
        ({"output_format": {"choice": []}}, "output_format.choice"),
        ({"output_format": {"regex": "a", "grammar": "b"}}, "exactly one"),
        ({"output_format": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [FIND, {"name": "f", "strict": True, "parameters": {"not": {}}}]}, "tools[1].function"),
        ({"tools": [FIND, FIND]}, "Two of `tools`"),
        ({"tools": [{"name": 'a"b'}]}, "tools[0]"),
        ({"tools": [FIND], "allowed_tools": ["now"]}, "not in `tools`"),
        ({"tools": [FIND], "allowed_tools": ["find"] * 2000}, "at most 1,024"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": "find"}, "tool_choice"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_errors_name_the_cause_and_reach_no_worker(mesh, options, named):
    with pytest.raises(daybreak.InvalidRequestError) as caught:
        mesh.client.chat("Hi", **options)
    assert named in str(caught.value) and not mesh.script.calls


def test_a_slow_schema_is_refused_in_time(mesh, monkeypatch):
    monkeypatch.setattr(gateway.requests.grammars, "COMPILE_SECONDS", 0.3)
    with pytest.raises(daybreak.InvalidRequestError, match="seconds to compile"):
        mesh.client.chat("Hi", output_format={"json_schema": SLOW})
    monkeypatch.undo()
    assert mesh.client.generate("Hi", output_format={"regex": "after"}).text == REPLY


def test_grammars_that_are_being_compiled_do_not_block_other_requests(mesh, monkeypatch):
    waiting, release = [], threading.Event()

    async def stuck(_, question, tenant_limit):
        waiting.append(question)
        while not release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return ""

    monkeypatch.setattr(gateway.requests.grammars.GrammarCompiler, "compile", stuck)
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(THREADS):
            threads.submit(mesh.client.generate, "Hi", output_format={"regex": "a"}, max_tokens=1)
        try:
            until(lambda: len(waiting) == THREADS)
            assert mesh.client.generate("Hi", max_tokens=1).text == REPLY[0]
        finally:
            release.set()


def test_models_and_tokens(mesh):
    (card,) = mesh.http.get("/v1/models").json()["data"]
    assert mesh.client.models() == [daybreak.Model(NAME, card["max_model_len"])]
    options = {"tools": TOOLS, "add_generation_prompt": False}
    over_rest = mesh.http.post("/tokenize", json={"messages": user("Hi")} | options).json()["tokens"]
    assert mesh.client.tokenize(user("Hi"), **options) == over_rest
    with pytest.raises(daybreak.InvalidRequestError, match="token_ids"):
        mesh.client.detokenize([-1])
    with pytest.raises(daybreak.InvalidRequestError, match="belongs to a chat"):
        mesh.client.tokenize("Hi", tools=TOOLS)


async def test_the_asyncio_client_has_them_too(mesh):
    async with daybreak.AsyncClient(mesh.address) as client:
        assert await client.detokenize(await client.tokenize("é<|eos|>")) == "é<|eos|>"
        assert [model.name for model in await client.models()] == [NAME]
        assert calls_of(await client.chat("Hi", tools=TOOLS)) == CALLS


def test_the_chat_command_keeps_reasoning_out_of_a_pipe(mesh):
    mesh.script.tokens = [*b"<think>Hm.</think>Yes.", EOS]
    result = chat("Hi", "--url", mesh.url)
    assert (result.stdout, result.stderr) == ("Yes.\n", "Hm.\n\n")


def test_flags_override_what_is_detected(folder, shared_redis):
    flags = {"tool_call_parser": "glm47", "reasoning_parser": "deepseek_r1"}
    with ScriptedMesh(folder, shared_redis, **flags) as mesh:
        for role in ("vision", "decode"):
            mesh.add(role)
        mesh.script.tokens = [*b"Hm.</think><tool_call>now</tool_call>", EOS]
        reply = mesh.client.chat("Hi", tools=TOOLS)
        assert (reply.reasoning, calls_of(reply)) == ("Hm.", CALLS[1:])


def test_tools_are_refused_if_the_models_calls_could_not_be_read(folder, shared_redis, tmp_path):
    (template := tmp_path / "unknown.jinja").write_text("{{ tools }}" + CHAT_TEMPLATE)
    with (
        ScriptedMesh(folder, shared_redis, chat_template=template) as mesh,
        pytest.raises(daybreak.InvalidRequestError, match="--tool-call-parser"),
    ):
        mesh.client.chat("Hi", tools=TOOLS)


def test_a_reply_that_has_begun_cannot_be_given_a_format(mesh):
    messages = [*user("Hi"), {"role": "assistant", "content": "{"}]
    with pytest.raises(daybreak.InvalidRequestError, match="has begun"):
        mesh.client.chat(messages, continue_final_message=True, output_format={"json_object": True})
