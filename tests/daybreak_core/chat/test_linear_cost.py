"""Parsing an output and rendering a chat cost work in proportion to their length.

Work is counted, not timed: the calls that are made, and the bytes that each step copies.
"""

import sys
import tracemalloc

import pytest

from daybreak.v1.sequence_pb2 import Sampling, SequenceUpdate
from daybreak_core.chat.messages import Chat, Message, ToolCall
from daybreak_core.chat.template import TemplateFormat, load_chat_format
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from gateway.requests.prompts import Prompt
from gateway.streaming.output_processor import Choice
from tests.daybreak_core.chat.parsers.replies import END, Vocabulary, deltas_of, expecting, outcome
from tests.daybreak_core.helpers import kimi_model

SPACES = " " * 64
FIND = '{"name": "find", "arguments": {}}'


def calls_made(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def bytes_for_one_more(name, start, piece, count):
    """Return the memory that parsing one token allocates, after `start` and `count` tokens like it."""
    vocabulary = Vocabulary()
    token_ids = vocabulary.encode(start) + vocabulary.encode(piece, lambda _: []) * count
    choice = Choice(
        Prompt([0]), Sampling(), 0, Detokenizer(vocabulary), (), expecting(vocabulary, name, "before")
    )
    choice.absorb(SequenceUpdate(token_ids=token_ids))
    peaks = []
    for offset in range(len(token_ids), len(token_ids) + 3):  # A list may happen to grow in one of them.
        update = SequenceUpdate(offset=offset, token_ids=token_ids[-1:])
        tracemalloc.start()
        choice.absorb(update)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return min(peaks)


def test_50_000_tokens_of_trailing_whitespace():
    assert bytes_for_one_more("hermes", "Hi", " ", 50_000) < 2 * bytes_for_one_more("hermes", "Hi", " ", 50)
    vocabulary, text = Vocabulary(), "Hi" + " " * 50_000
    deltas = deltas_of(vocabulary, expecting(vocabulary, "hermes"), [*vocabulary.encode(text), END], ends=[])
    assert outcome(deltas) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", "", SPACES),
        ("hermes", "<think>a", SPACES),
        ("hermes", "<tool_call>", SPACES),
        ("hermes", f"<tool_call>{FIND}</tool_call>", SPACES),
        ("granite", '<|tool_call|>[{"arguments": {"city": "', "x" * 64),
        ("glm47", "<tool_call>", "x" * 64),
        ("qwen3_coder", "<tool_call><function=find><parameter=city>a</parameter>", SPACES),
        ("kimi_k3", "<|close|>", SPACES),
    ],
)
def test_a_token_copies_none_of_the_text_that_is_held_back(name, start, piece):
    assert bytes_for_one_more(name, start, piece, 1000) < 2 * bytes_for_one_more(name, start, piece, 10)


def reading(text, stops=()):
    vocabulary = Vocabulary()
    token_ids = [*vocabulary.encode(text), END]
    return lambda: outcome(deltas_of(vocabulary, expecting(vocabulary, "hermes"), token_ids, stops, ends=[]))


def test_broken_calls_that_nest_are_not_read_again_and_again():
    broken = '<tool_call>{"\\"":["'
    few, many = (calls_made(reading(broken * count)) for count in (40, 160))
    assert many < 6 * few
    assert reading(broken * 160)() == ("", broken * 160, [], "stop")


def test_the_length_of_a_stop_string_adds_no_calls_for_each_token():
    short, long = (calls_made(reading("a" * 1000, ["a" * n + "b", "ab" + "c" * n])) for n in (5, 500))
    assert long < 2 * short


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_many_calls_results_and_tools_in_a_chat(tmp_path, template):
    tokenizer = load_tokenizer(model := kimi_model(tmp_path))
    chat_format = TemplateFormat(template, tokenizer, {}) if template else load_chat_format(model, tokenizer)

    def rendering(count):
        calls = tuple(ToolCall("f", '{"a": "[EOS]"}', str(number)) for number in range(count))
        turns = [(Message("tool", ("a",), tool_call_id=call.id), Message("user", ("b",))) for call in calls]
        messages = [
            Message("assistant", (), tool_calls=calls),
            *(message for turn in turns for message in turn),
        ]
        tools = [{"type": "function", "function": {"name": call.id}} for call in calls]
        return lambda: chat_format.encode(Chat(messages, tools=tools))

    assert calls_made(rendering(400)) < 4.5 * calls_made(rendering(100))
