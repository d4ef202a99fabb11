"""Tests the REST API, through OpenAI's own client and plain HTTP."""

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testkit.checkpoints import TOKEN_ID, VOCAB_SIZE
from tests.gateway.conftest import events, image_part, png, user
from tests.gateway.scripted import CACHED_TOKENS, EOS, NAME, ScriptedMesh

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI deprecates its completions route.

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BOS, SYSTEM, USER, ASSISTANT = (TOKEN_ID[f"<|{name}|>"] for name in ("bos", "system", "user", "assistant"))


def post(mesh, route, **fields):
    """Post JSON made by the standard library, which can write NaN and a lone surrogate."""
    return mesh.http.post(route, content=json.dumps(fields))


def prompt_of(mesh, messages, **fields):
    response = post(mesh, CHAT, messages=messages, **fields)
    assert response.status_code == 200, response.text
    return list(mesh.script.last_sequence.token_ids)


def test_chat(mesh):
    reply = mesh.openai.chat.completions.create(model=NAME, messages=user("Hi"))
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Hello there",
        "stop",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 12, 18)
    assert reply.usage.prompt_tokens_details.cached_tokens == CACHED_TOKENS
    assert list(mesh.script.last_sequence.token_ids) == [BOS, USER, *b"Hi", EOS, ASSISTANT]


def test_the_openai_stream_helper_rebuilds_the_reply(mesh):
    with mesh.openai.chat.completions.stream(model=NAME, messages=user("Hi"), n=2, logprobs=True) as stream:
        first, second = stream.get_final_completion().choices
    assert (first.message.content, second.message.content) == ("Hello there", "ello there")


def test_stream_ends_with_usage_and_omits_unused_fields(mesh):
    response = post(mesh, CHAT, messages=user("Hi"), stream=True, stream_options={"include_usage": True})
    first, second, *_, end, usage = events(response)
    assert first["choices"] == [
        {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    ]
    assert second["choices"] == [{"index": 0, "delta": {"content": "H"}, "finish_reason": None}]
    assert end["choices"] == [{"index": 0, "delta": {}, "finish_reason": "stop"}]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 12)
    assert "usage" not in end


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i", "cache_control": {}}]},
        {"content": ["Hi"]},
        {"content": "Hi", "tool_calls": [], "name": None, "function_call": None, "mood": "good"},
    ],
)
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_every_form_of_content_gives_the_plain_prompt(mesh, role, message):
    assert prompt_of(mesh, [{"role": role, **message}]) == prompt_of(mesh, [{"role": role, "content": "Hi"}])


@pytest.mark.parametrize("content", [None, [], [{"type": "text", "text": None}]])
def test_absent_content_is_empty(mesh, content):
    assert prompt_of(mesh, user(content)) == [BOS, USER, EOS, ASSISTANT]


def test_null_unknown_and_neutral_options_change_nothing(mesh):
    nulls = dict.fromkeys(
        ["model", "n", "stop", "stream", "stream_options", "logit_bias", "tools", "logprobs"]
    )
    neutral = {
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "functions": [],
        "user": "x",
        "new": 1,
    }
    post(mesh, CHAT, messages=user("Hi"), seed=1)
    plain = mesh.script.last_sequence.sampling
    prompt_of(mesh, user("Hi"), seed=1, **nulls, **neutral)
    assert mesh.script.last_sequence.sampling == plain


def test_developer_and_two_system_messages(mesh):
    messages = [{"role": "developer", "content": "a"}, {"role": "system", "content": "b"}]
    assert prompt_of(mesh, messages) == [BOS, SYSTEM, *b"a", EOS, SYSTEM, *b"b", EOS, ASSISTANT]


def test_half_a_surrogate_pair(mesh):
    half = "half \ud83d"
    assert prompt_of(mesh, user(half), stop=half, **{half: 1})[2:-2] == list("half \ufffd".encode())
    assert (
        post(mesh, COMPLETIONS, prompt=half, echo=True, max_tokens=0).json()["choices"][0]["text"]
        == "half \ufffd"
    )
    assert post(mesh, COMPLETIONS, prompt="a", model=half).status_code == 404
    assert post(mesh, COMPLETIONS, prompt="a", logit_bias={half: "x"}).status_code == 400


def test_typed_control_tokens_stay_text_beside_an_image(mesh):
    typed = "<image><|eos|>"
    token_ids = prompt_of(mesh, user([typed, image_part(png(), detail="low")]))
    (span,) = mesh.script.last_sequence.images
    assert token_ids[: span.offset] == [BOS, USER, *typed.encode()]
    assert token_ids[span.offset + span.length :] == [EOS, ASSISTANT]
    assert (token_ids.count(TOKEN_ID["<image>"]), list(span.grid)) == (4, [0, 0])


@pytest.mark.parametrize("stop", ["o t", ["", "never", "o t"]])
def test_a_stop_string_cuts_the_text_and_cancels_decode(mesh, stop):
    mesh.script.hangs["decode"] = 9
    (choice,) = mesh.openai.completions.create(model=NAME, prompt="a", stop=stop).choices
    assert (choice.text, choice.finish_reason) == ("Hell", "stop")


def test_deltas_hold_whole_characters(mesh):
    mesh.script.tokens = [*"日🙂\u2028".encode(), EOS]
    chunks = events(post(mesh, COMPLETIONS, prompt="a", stream=True, return_token_ids=True))
    assert [text for chunk in chunks if (text := chunk["choices"][0]["text"])] == ["日", "🙂", "\u2028"]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == mesh.script.tokens


@pytest.mark.parametrize(
    ("limits", "text"),
    [({"max_tokens": 2}, "He"), ({"max_completion_tokens": 3.0}, "Hel"), ({"max_tokens": 0}, "")],
)
def test_limits_on_the_reply(mesh, limits, text):
    (choice,) = post(mesh, CHAT, messages=user("Hi"), **limits).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "length")


def test_unset_options_come_from_the_model_and_the_seed_is_reported(mesh):
    seeds = [post(mesh, COMPLETIONS, prompt="abc").json()["seed"] for _ in range(2)]
    sampling = mesh.script.last_sequence.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (
        0.5,
        7,
        1,
        4096 - 3,
    )
    assert seeds[0] != seeds[1] == sampling.seed


def test_every_option_reaches_the_workers(mesh):
    options = {
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0,
        "top_p": 0.5,
        "top_k": 3,
        "min_p": 0.25,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
        "seed": -5,
        "stop_token_ids": [7],
        "logprobs": 0,
    }
    post(mesh, COMPLETIONS, prompt="a", ignore_eos=True, priority=-3, logit_bias={"5": -100}, **options)
    sequence = mesh.script.last_sequence
    assert sequence.sampling == type(sequence.sampling)(logit_bias={5: -100}, **options)
    assert sequence.priority == -3


def test_choices_of_several_prompts(mesh):
    reply = mesh.openai.completions.create(model=NAME, prompt=["ab", [99]], n=2, max_tokens=2, echo=True)
    assert [(c.index, c.text) for c in reply.choices] == [(0, "abHe"), (1, "abel"), (2, "cll"), (3, "clo")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)
    assert len({request.sequence.id for request in mesh.script.requests("decode")}) == 4


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_with_logprobs(mesh, max_tokens):
    create = mesh.openai.completions.create
    (choice,) = create(model=NAME, prompt="aéb", echo=True, logprobs=1, max_tokens=max_tokens).choices
    reply = "Hel"[:max_tokens]
    assert choice.text == "aéb" + reply
    assert choice.logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", *reply]
    assert choice.logprobs.token_logprobs == [None, *(-byte / 8 for byte in f"éb{reply}".encode())]
    assert choice.logprobs.top_logprobs[3] == {"A": -65 / 8, "b": -98 / 8}
    assert choice.logprobs.text_offset == [0, 1, 1, 2, *range(3, 3 + max_tokens)]
    assert len(mesh.script.requests("decode")) == (max_tokens > 1)


def test_chat_logprobs(mesh):
    reply = mesh.openai.chat.completions.create(
        model=NAME, messages=user("Hi"), logprobs=True, top_logprobs=2
    )
    first = reply.choices[0].logprobs.content[0]
    assert (first.token, first.logprob, first.bytes) == ("H", -9, [72])
    assert [entry.token for entry in first.top_logprobs] == ["A", "B"]


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"prompt": ""}, "prompt", "at least 1"),
        ({"prompt": []}, "prompt", "at least 1"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": [1.5]}, "prompt", "token ids"),
        ({"prompt": [-1]}, "prompt", "0 to 383"),
        ({"prompt": [1, VOCAB_SIZE]}, "prompt", "0 to 383"),
        ({"prompt": [10**30]}, "prompt", "0 to 383"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias", "0 to 383"),
        ({"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"1": float("nan")}}, "logit_bias", "-100 to 100"),
        ({"stop_token_ids": [-1]}, "stop_token_ids", "0 to 383"),
        ({"temperature": float("nan")}, "temperature", "0 to 100"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"top_p": float("inf")}, "top_p", "0 to 1"),
        ({"max_tokens": -1}, "max_tokens", "from 0"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "0 to 2"),
        ({"seed": 2**63}, "seed", str(2**63 - 1)),
        ({"n": 0}, "n", "1 to 256"),
        ({"prompt": ["a", "b"], "n": 200}, "prompt", "256"),
        ({"logprobs": 21}, "logprobs", "0 to 20"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": [1]}, "stop[0]", "string"),
        ({"suffix": "end"}, "suffix", "does not implement"),
        ({"best_of": 2}, "best_of", "does not implement"),
        ({"messages": []}, "messages", "empty"),
        ({"messages": ["Hi"]}, "messages[0]", "object"),
        ({"messages": user(5)}, "messages[0].content", "string"),
        ({"messages": [{"role": "<|eos|>", "content": "a"}]}, "messages", "role"),
        ({"messages": user([{"type": "input_audio"}])}, "messages", "input_audio"),
        ({"messages": user([image_part(b"not an image")])}, "messages", "Image 1: The bytes"),
        ({"messages": user([image_part(png(), detail="huge")])}, "messages", "`detail`"),
        ({"messages": user([{"image_url": "data:image/png;base64,A"}])}, "messages", "base64"),
        ({"messages": user([image_part(png())] * 65)}, "messages", "at most 64"),
        ({"messages": user("Hi"), "top_logprobs": 2}, "top_logprobs", "`logprobs`"),
        ({"messages": user("Hi"), "functions": [{"name": "f"}]}, "functions", "does not implement"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
            "required",
        ),
        ({"messages": [user("a")[0] | {"tool_calls": [CALL]}]}, "messages", "only an assistant's"),
    ],
)
def test_bad_requests_name_the_field_and_reach_no_worker(mesh, fields, param, hint):
    route, prompt = (CHAT, {}) if "messages" in fields else (COMPLETIONS, {"prompt": "a"})
    response = post(mesh, route, stream=True, **prompt | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert hint in error["message"]
    assert not mesh.script.calls


@pytest.mark.parametrize(("length", "max_tokens"), [(4096, None), (4090, 7), (4097, 0), (10**6, 1)])
def test_overflow(mesh, length, max_tokens):
    with pytest.raises(openai.BadRequestError, match="4096 tokens") as caught:
        mesh.openai.completions.create(model=NAME, prompt="a" * length, max_tokens=max_tokens)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(("length", "max_tokens"), [(4095, None), (4090, 6), (4096, 0)])
def test_the_whole_context_can_be_used(mesh, length, max_tokens):
    assert (
        post(mesh, COMPLETIONS, prompt="a" * length, max_tokens=max_tokens).json()["usage"]["total_tokens"]
        == 4096
    )


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", pytest.param(b"[" * 100_000, id="deep")])
def test_bodies_that_are_no_object(mesh, body):
    response = mesh.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("The body is not valid")


def test_a_body_over_the_limit(mesh):
    assert mesh.http.post(CHAT, content=(b" " * 2**20 for _ in range(65))).status_code == 413


def test_images_are_told_apart_by_their_pixels(mesh):
    mislabelled = image_part(png("red"), header="data:image/jpeg;charset=utf-8;base64")
    prompt_of(mesh, user([image_part(png("red")), mislabelled, image_part(png("blue", (1, 1)))]))
    red, same, blue = mesh.script.last_sequence.images
    assert red.digest == same.digest != blue.digest
    assert [request.digest for request in mesh.script.requests("vision")] == [red.digest, blue.digest]
    assert (same.offset, red.source) == (red.offset + red.length, mesh.workers[0].node.address)


def test_models(mesh):
    assert [(model.id, model.max_model_len) for model in mesh.openai.models.list()] == [(NAME, 4096)]
    assert mesh.openai.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.NotFoundError, match=f"The models are: {NAME}"):
        mesh.openai.completions.create(model="other", prompt="a")


def test_an_unknown_route(mesh):
    response = mesh.http.post("/chat/completions")
    assert response.status_code == 404
    assert "/v1" in response.json()["error"]["message"]


def test_tokenize_and_detokenize(mesh):
    reply = post(mesh, "/tokenize", prompt="é<|eos|>").json()
    assert reply == {"count": 3, "max_model_len": 4096, "tokens": [0xC3, 0xA9, EOS]}
    assert post(mesh, "/detokenize", tokens=reply["tokens"]).json() == {"prompt": "é<|eos|>"}
    messages = user([image_part(png()), "Hi"])
    assert post(mesh, "/tokenize", messages=messages).json()["tokens"] == prompt_of(mesh, messages)
    assert post(mesh, "/tokenize").status_code == post(mesh, "/detokenize", tokens=[-1]).status_code == 400


def test_metrics_count_tokens(mesh):
    def read():
        families = text_string_to_metric_families(mesh.http.get("/metrics").text)
        return {sample.name.removeprefix("daybreak_"): sample.value for f in families for sample in f.samples}

    before = read()
    post(mesh, COMPLETIONS, prompt="abc", max_tokens=5)
    gained = {name: value - before[name] for name, value in read().items()}
    assert (gained["prompt_tokens_total"], gained["generation_tokens_total"]) == (3, 5)
    assert (gained["time_to_first_token_seconds_count"], gained["inter_token_latency_seconds_count"]) == (
        1,
        4,
    )


def test_tools_are_tokenized_and_earlier_calls_are_shown(folder, shared_redis, tmp_path):
    template = "{{ tools | tojson }}{{ messages | tojson }}{{ enable_thinking }}"
    (tmp_path / "own.jinja").write_text(template)
    tools = [{"type": "function", "function": {"name": "f", "description": "Does."}}]
    messages = [{"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "So"}]
    with ScriptedMesh(folder, shared_redis, chat_template=tmp_path / "own.jinja") as mesh:
        mesh.add("decode")
        tokens = post(mesh, "/tokenize", messages=messages, tools=tools).json()["tokens"]
        assert bytes(tokens).decode().startswith(json.dumps(tools))
        shown = bytes(prompt_of(mesh, messages, reasoning_effort="none")).decode()
        assert '"arguments": {}' in shown and '"So"' in shown and shown.endswith("False")
        for fields in ({"prompt": "a", "tools": tools}, {"messages": messages, "tools": [{}]}):
            assert post(mesh, "/tokenize", **fields).json()["error"]["param"].startswith("tools")
