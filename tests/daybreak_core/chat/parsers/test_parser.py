"""An output has the same reasoning, text and tool calls however it is split into tokens and updates."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daybreak_core.chat.parsers.formats import TOOL_CALL_FORMATS
from tests.daybreak_core.chat.parsers.replies import (
    CALLS,
    MARKERS,
    WRITTEN,
    Vocabulary,
    deltas_of,
    expecting,
    outcome,
)
from tests.gateway.streaming.test_output_processor import cut_before_first_stop

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
LETTERS = 'ab é日🙂\n"\\{}<>'
TEXTS = st.text(LETTERS, max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS | st.sampled_from(["1", "null", '"a"']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=3,
)


def read(name, text, *, has_markers=True, stops=(), parse=json.loads, **options):
    vocabulary = Vocabulary(has_markers)
    expected = expecting(vocabulary, name, **options)
    return outcome(deltas_of(vocabulary, expected, vocabulary.encode(text), stops), parse)


def turn(name, thinking, text, calls):
    """Return a turn as the model writes it after a prompt that has opened the reasoning."""
    if name == "kimi_k3":
        answer = f"<|open|>response<|sep|>{text}<|close|>response<|sep|>"
        return f"{thinking}<|close|>think<|sep|>{answer}{calls}<|close|>message<|sep|><end>"
    return f"\n{thinking}\n</think>\n\n{text}{calls}<end>"


def write(name, calls):
    return TOOL_CALL_FORMATS[name].write([(tool, json.dumps(values), values) for tool, values in calls])


def random_cuts(draw):
    return lambda length: draw.sample(range(length), draw.randint(0, length))


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", WRITTEN)
def test_each_published_format_cut_at_every_place(name, has_markers):
    text = turn(name, "Hm é.", "Wait 日.\n", WRITTEN[name])
    whole = ("Hm é.", "Wait 日.", CALLS, "tool_calls")
    assert read(name, text, reasoning_state="inside", has_markers=has_markers) == whole
    vocabulary = Vocabulary(has_markers)
    expected = expecting(vocabulary, name, "inside")
    for place in range(40 if has_markers else len(text.encode())):
        token_ids = vocabulary.encode(text, lambda length, place=place: [min(place, length)])
        assert outcome(deltas_of(vocabulary, expected, token_ids)) == whole


@pytest.mark.parametrize("name", WRITTEN)
def test_a_format_writes_calls_as_published(name):
    assert write(name, CALLS) == WRITTEN[name].replace('"1"', '"0"').replace('"2"', '"1"')


@seeded
@given(
    st.sampled_from(list(WRITTEN)),
    TEXTS,
    TEXTS,
    st.lists(st.dictionaries(st.sampled_from(["a", "b c", "é"]), VALUES), max_size=3),
    st.lists(st.text(LETTERS, max_size=2), max_size=2),
    st.integers(),
)
def test_joined_deltas_are_what_the_model_meant(name, reasoning, text, arguments, stops, seed):
    calls = [(f"tool{number}", values) for number, values in enumerate(arguments)]
    tools = {
        tool: {"properties": {key: {"const": value} for key, value in values.items()}}
        for tool, values in calls
    }
    draw, vocabulary = random.Random(seed), Vocabulary(seed % 3 > 0)
    written = turn(name, reasoning, text, write(name, calls) if calls else "")
    token_ids = vocabulary.encode(written, random_cuts(draw))
    ends = sorted(random_cuts(draw)(len(token_ids)))
    deltas = list(
        deltas_of(vocabulary, expecting(vocabulary, name, "inside", tools=tools), token_ids, stops, ends)
    )

    said, reason = cut_before_first_stop(text.strip() if calls else text.lstrip(), stops)
    calls = calls if reason == "length" else []
    assert outcome(deltas) == (reasoning.strip(), said, calls, "tool_calls" if calls else "stop")
    pieces = [piece for delta in deltas for piece in delta.tool_calls]
    assert [piece.index for piece in pieces] == sorted(piece.index for piece in pieces)
    assert len({piece.id for piece in pieces if piece.id}) == sum(bool(p.name) for p in pieces) == len(calls)


@seeded
@given(st.sampled_from(list(WRITTEN)), st.lists(TEXTS, max_size=2), st.integers())
def test_a_mangled_reply_reads_the_same_however_it_is_cut(name, stops, seed):
    draw, vocabulary = random.Random(seed), Vocabulary(seed % 3 > 0)
    text = "<think>" + turn(name, "a", "b", WRITTEN[name])
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(len(text) + 1)
        text = text[:start] + draw.choice([*MARKERS, *LETTERS * 3]) + text[start + draw.choice([0, 3, 30]) :]
    expected = expecting(vocabulary, name, draw.choice(["before", "inside", "after"]), one_call=seed % 5 == 0)
    whole = deltas_of(vocabulary, expected, vocabulary.encode(text, lambda length: []), stops, ends=[])
    pieces = deltas_of(vocabulary, expected, vocabulary.encode(text, random_cuts(draw)), stops)
    assert outcome(pieces, str) == outcome(whole, str)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_reply_cut_by_its_length_gives_a_prefix_and_no_markup(name):
    vocabulary = Vocabulary()
    expected, token_ids = expecting(vocabulary, name), vocabulary.encode("Hi" + WRITTEN[name])
    whole = outcome(deltas_of(vocabulary, expected, token_ids), str)[2]
    for length in range(4, len(token_ids)):
        _, text, calls, reason = outcome(deltas_of(vocabulary, expected, token_ids[:length]), str)
        assert (text, reason) == ("Hi", "length")
        assert all(
            n == name and full.startswith(a) for (n, a), (name, full) in zip(calls, whole, strict=False)
        )


@pytest.mark.parametrize("name", WRITTEN)
def test_closing_tags_inside_a_string_are_kept(name):
    form = TOOL_CALL_FORMATS[name]
    closers = f"a{form.tags.end if form.tags else ''}b{form.tail}c{form.closing}</think>".replace("\n", "")
    calls = [("find", {"city": closers})]
    written = form.write([("find", json.dumps({"city": closers}, ensure_ascii=False), {"city": closers})])
    assert read(name, written + "<end>") == ("", "", calls, "tool_calls")


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_stream_as_they_come(name):
    vocabulary = Vocabulary()
    token_ids = vocabulary.encode(write(name, [("find", {"city": "Constantinople"})]))
    deltas = deltas_of(vocabulary, expecting(vocabulary, name), token_ids)
    assert "Constantinople" in "".join(
        c.arguments for d in deltas for c in d.tool_calls if len(c.arguments) == 1
    )


@pytest.mark.parametrize("name", WRITTEN)
def test_without_parallel_calls_the_reply_ends_after_one(name):
    assert read(name, WRITTEN[name], one_call=True) == ("", "", CALLS[:1], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        # Granite 3.1 wrote these four.
        '<tool_call>[{"arguments": {"city": "Rome"}, "name": "find"}]',
        '<tool_call>[{"arguments": {"city": "Rome"}, "name": "find"}}]',
        '<tool_call>[{"arguments": {"query": "a"}, "name": "find", "arguments": {"city": "Rome"}}]',
        '<function_call>[{"name": "find", "arguments": {"city": "Rome"}, "label": "a"}]',
        '<|tool_call|> [\n  {\n    "name": "find",\n    "parameters": {"city": "Rome"}\n  }\n]\n',
        '<|tool_call|>{"name": "find", "arguments": "{\\"city\\": \\"Rome\\"}"}',
    ],
)
def test_the_ways_in_which_small_models_write_a_call(text):
    vocabulary = Vocabulary()
    del vocabulary.markers["<tool_call>"]
    deltas = deltas_of(vocabulary, expecting(vocabulary, "granite"), vocabulary.encode(text + "<end>"))
    assert outcome(deltas) == ("", "", [("find", {"city": "Rome"})], "tool_calls")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "{}"),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}</tool_call>', "{}"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "b\nc"}}</tool_call>', '{"a": "b\\nc"}'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": [1</tool_call>', '{"a": [1'),
        ("glm45", "<tool_call>now<arg_key>a</arg_key><arg_value>1e2</arg_value></tool_call>", '{"a": 1e2}'),
        (
            "glm47",
            "<tool_call>now<arg_key>a</arg_key>\n<arg_value>NaN</arg_value></tool_call>",
            '{"a": "NaN"}',
        ),
        (
            "kimi_k2",
            WRITTEN["kimi_k2"].partition("find")[0] + "now:7<|tool_call_argument_begin|><|tool_call_end|>",
            "{}",
        ),
        (
            "kimi_k3",
            '<|open|>tools<|sep|><|open|>call tool="now" index="1"<|sep|><|open|>json type="object"<|sep|>'
            '{"a":1}<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
            '{"a":1}',
        ),
    ],
)
def test_odd_arguments(name, text, arguments):
    assert read(name, text + "<end>", parse=str) == ("", "", [("now", arguments)], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> first. ",
        '<tool_call>{"name": 3}</tool_call>',
        '<\0tool_call>{"name": "now"}<\0/tool_call>',  # Written as text, although there is a token.
        " <\0think>a</\0think>b",
    ],
)
def test_what_is_no_call_and_no_reasoning_stays_text(text):
    assert read("hermes", text + "<end>", reasoning_state="before") == (
        "",
        text.replace("\0", ""),
        [],
        "stop",
    )


def test_text_between_and_after_calls_is_kept():
    first, second = WRITTEN["hermes"].split("</tool_call>\n")
    assert read("hermes", f"A\n{first}</tool_call>B{second}C\n<end>") == ("", "A\nBC", CALLS, "tool_calls")


def test_reasoning():
    assert read(None, "\n<think>a</think>\n\nb <end>", reasoning_state="before") == ("a", "b ", [], "stop")
    assert read(None, "<think>a, and", reasoning_state="inside") == ("a, and", "", [], "length")
    assert read(None, "a.b</think>c.d<end>", reasoning_state="inside", stops=["."]) == (
        "a.b",
        "c",
        [],
        "stop",
    )
    assert read("hermes", "A <tool_call></think><end>", reasoning_state="inside")[0] == "A <tool_call>"
    assert read("kimi_k2", f"a{WRITTEN['kimi_k2']}<end>", reasoning_state="inside") == (
        "a",
        "",
        CALLS,
        "tool_calls",
    )


def test_text_that_a_grammar_constrains_is_kept_as_it_is():
    text = ' "<tool_call>{"name": "now"}" '
    options = {
        "reasoning_state": "inside",
        "has_markers": False,
        "has_structured_output": True,
        "keeps_space": True,
    }
    assert read("hermes", f"a</think>{text}<end>", **options) == ("a", text, [], "stop")


def test_a_boolean_may_be_written_as_in_python():
    tools = {"f": {"properties": {"a": {"type": "boolean"}, "b": {"type": "string"}}}}
    text = write("qwen3_coder", [("f", {"a": "True", "b": "True"})]) + "<end>"
    assert read("qwen3_coder", text, tools=tools)[2] == [("f", {"a": True, "b": "True"})]
