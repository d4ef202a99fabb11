"""Tests that a prompt that cannot fit is rejected with little work, and that one that fits never is."""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from daybreak_core.architectures.registry import open_model
from daybreak_core.settings import Settings
from daybreak_core.tokenizer.tokenizer import JsonTokenizer
from testkit.mesh.processes import SMOLLM
from tests.cancellation import stops_when_cancelled
from tests.gateway.conftest import user
from tests.gateway.scripted import NAME, ScriptedMesh

CONTEXT = 32_768
# Like Qwen3's, this template shows tools as JSON, drops earlier reasoning and trims each message.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    source, folder = open_model(Settings(model=SMOLLM)).folder, tmp_path_factory.mktemp("smollm")
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    for path in source.glob("*.safetensors"):
        (folder / path.name).symlink_to(path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def mesh(model_folder, shared_redis):
    with ScriptedMesh(model_folder, shared_redis, hf_overrides={"max_position_embeddings": CONTEXT}) as mesh:
        mesh.add("decode")
        yield mesh


@pytest.fixture(scope="module")
def oracle(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


def post(mesh, **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return mesh.http.post(path, json=body | {"max_tokens": 1}).json()


def tool(number, description):
    return {"type": "function", "function": {"name": f"tool{number}", "description": description}}


def call(arguments):
    function = {"name": "a", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": function}]}


OVERLONG = {
    "words": lambda: {"prompt": "some words " * 90_000},
    "chat": lambda: {"messages": user("some words " * 90_000)},
    "messages": lambda: {"messages": user("a") * 16_000},
    "prompts": lambda: {"prompt": ["some words " * 1000] * 100 + ["some words " * 20_000]},
    "tools": lambda: {"messages": user("a"), "tools": [tool(n, "some words " * 90) for n in range(1000)]},
    "arguments": lambda: {"messages": [*user("a"), call(json.dumps({"a": "some words " * 120_000}))]},
    "one letter": lambda: {"prompt": "a" * 1_000_000},
    "digits": lambda: {"prompt": "0123456789" * 30_000},
    "chinese": lambda: {"messages": user("汉字" * 400_000)},
}


@pytest.fixture
def counts(monkeypatch):
    """Return a list that collects the number of tokens from each call of the tokenizer."""

    def counting(encode):
        def wrapper(self, text, **options):
            token_ids = encode(self, text, **options)
            counts.append(len(token_ids))
            return token_ids

        return wrapper

    counts = []
    for name in ("encode", "encode_plain"):
        monkeypatch.setattr(JsonTokenizer, name, counting(getattr(JsonTokenizer, name)))
    return counts


@pytest.mark.parametrize("case", OVERLONG)
def test_little_of_an_overlong_prompt_is_tokenized(mesh, counts, case):
    assert post(mesh, **OVERLONG[case]())["error"]["code"] == "context_length_exceeded"
    assert sum(counts) <= (3 * CONTEXT if case in ("digits", "chinese") else 0)


@pytest.mark.parametrize("text", ["some words " * 16_000 + "é", "汉字 " * 5000], ids=["english", "chinese"])
def test_a_prompt_that_fits_is_tokenized_once(mesh, oracle, counts, text):
    length = len(oracle.encode(text))
    assert post(mesh, prompt=text)["usage"]["prompt_tokens"] == length
    assert sum(counts) < 1.1 * length


@pytest.mark.parametrize(
    "pieces",
    [
        ["the ", "a ", "of "],
        ["a,", "b.", "c\n", "it's "],
        [" " * 40, "-" * 64],
        ["7"],
        ["a" * 8],
        ["汉", "é ", "\n\n"],
    ],
    ids=["words", "punctuation", "long tokens", "digits", "one letter", "unicode"],
)
def test_a_prompt_that_fills_the_context_is_served(mesh, oracle, pieces):
    text = "".join(random.Random(0).choices(pieces, k=CONTEXT))
    ends = oracle(text, return_offsets_mapping=True)["offset_mapping"]
    text = text[: ends[CONTEXT - 5][1]]
    length = len(oracle.encode(text))
    assert CONTEXT - 10 < length < CONTEXT
    assert post(mesh, prompt=text)["usage"]["prompt_tokens"] == length


@pytest.mark.parametrize(
    "messages",
    [
        [
            *user("a"),
            {"role": "assistant", "content": "<think>" + "hm, " * 800_000 + "</think>b"},
            *user("c"),
        ],
        [
            *user("a"),
            {"role": "assistant", "content": "b", "reasoning_content": "hm, " * 800_000},
            *user("c"),
        ],
        user("a" + " " * 3_000_000),
        user("a") * 5400,
    ],
    ids=["thinking", "reasoning_content", "whitespace", "messages"],
)
def test_what_the_template_drops_does_not_count(mesh, oracle, messages):
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert post(mesh, messages=messages)["usage"]["prompt_tokens"] == len(expected)


def test_tokenize_counts_past_the_context(mesh, oracle):
    text = "some words " * 30_000
    assert mesh.http.post("/tokenize", json={"prompt": text}).json()["count"] == len(oracle.encode(text))


def test_a_text_that_no_context_could_hold_is_counted(model_folder, shared_redis, oracle):
    messages = user(text := "hello world " * 10_000)
    in_chat = len(oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    with ScriptedMesh(model_folder, shared_redis, hf_overrides={"max_position_embeddings": 1024}) as mesh:
        mesh.add("decode")
        assert mesh.http.post("/tokenize", json={"prompt": text}).json()["count"] == len(oracle.encode(text))
        reply = mesh.http.post("/v1/messages/count_tokens", json={"model": NAME, "messages": messages})
        assert reply.json() == {"input_tokens": in_chat}
        error = mesh.http.post("/tokenize", json={"prompt": "a " * 2**21}).json()["error"]
        assert error["message"].startswith("At most 1,048,576 tokens can be counted")


@pytest.mark.parametrize("route", ["/tokenize", "/v1/messages/count_tokens"])
@pytest.mark.parametrize("filler", [" ", "-", "internationalization"])
def test_a_huge_run_without_a_word_end_is_refused_before_it_is_tokenized(mesh, counts, route, filler):
    text = "a" + filler * (2_200_000 // len(filler)) + "a"
    body = {"prompt": text} if route == "/tokenize" else {"messages": user(text)}
    assert "in which no word ends" in mesh.http.post(route, json=body).json()["error"]["message"]
    assert counts == []


def test_a_huge_text_without_ascii_has_word_ends(mesh):
    text = ("é" + " " * 500) * 4400
    assert mesh.http.post("/tokenize", json={"prompt": text}).status_code == 200


@pytest.mark.parametrize("method", ["encode", "encode_plain"])
def test_tokenizing_stops_when_it_is_cancelled(model_folder, method):
    encode = getattr(JsonTokenizer(model_folder / "tokenizer.json"), method)
    assert stops_when_cancelled(lambda: encode("internationalization " * 400_000))


def test_an_echo_of_long_tokens_is_limited_by_its_characters(mesh, oracle):
    (spaces,) = oracle.encode(" " * 64)
    reply = post(mesh, prompt=[spaces] * 5000, echo=True, n=256)
    assert "`n` x the prompts' characters" in reply["error"]["message"]
