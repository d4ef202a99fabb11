"""Detects how a model marks tool calls and thinking, by parsing what its chat template renders.

A template renders earlier turns as the model writes them. So a format that cannot parse a rendered
turn would not parse the model's replies either, even if the two have some markers in common.
"""

import re
from collections.abc import Sequence

from daybreak_core.chat.messages import Json, Message, ToolCall
from daybreak_core.chat.parsers.formats import CALL_FORMATS, THINKING_FORMATS, CallFormat, ThinkingFormat
from daybreak_core.chat.parsers.parser import Expected, Piece, ReplyParser
from daybreak_core.chat.parsers.scanner import Alphabet
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import Tokenizer

_THOUGHT, _ANSWER = "probe_thought", "probe_answer"
_CALLS = (
    ToolCall("lookup", '{"key": "probe_first", "count": 3}', "call00001"),
    ToolCall("search", '{"key": "probe_second"}', "call00002"),
)
_SCHEMA: Json = {"properties": {"key": {"type": "string"}, "count": {"type": "integer"}}}
# A pair of tags of any name, such as `<seed:think>`, between which a template shows the thinking.
_TAGGED_THOUGHT = re.compile(rf"(<([^<>/\s]+)>)\s*{_THOUGHT}\s*(</\2>)\s*{_ANSWER}")

# The assistant's turns to render. Some templates refuse more than one call in a turn.
CALLING_TURNS = [Message("assistant", (), tool_calls=_CALLS[:count]) for count in (1, 2)]
THINKING_TURN = Message("assistant", (_ANSWER,), reasoning=_THOUGHT)


def detect_calls(source: str, renderings: Sequence[str], tokenizer: Tokenizer) -> CallFormat | None:
    """Return the template's format of tool calls. `renderings` are chats that end in each CALLING_TURNS."""
    text = source + "".join(renderings)
    for form in CALL_FORMATS.values():
        # A template that renders no calls, such as Granite 3's, can only tell the model how to begin one.
        is_named = form.sign in text and form.triggers[0] in text
        if is_named and all(_parses_calls(form, rendering, tokenizer) for rendering in renderings):
            return form
    return None


def detect_thinking(source: str, rendering: str, tokenizer: Tokenizer) -> ThinkingFormat | None:
    """Return the template's format of thinking. `rendering` is a chat that ends in THINKING_TURN."""
    forms = [form for form in THINKING_FORMATS.values() if form.ends[-1] in source + rendering]
    _, thought, after = rendering.partition(_THOUGHT)
    if not thought:  # Many templates drop earlier thinking.
        return forms[0] if forms else None
    if tags := _TAGGED_THOUGHT.search(rendering):
        forms.append(ThinkingFormat(tags[1], (tags[3],)))
    for form in forms:
        expected = Expected(Alphabet(tokenizer.markers, repr(form)), form, "inside")
        pieces = _parse(expected, thought + after, tokenizer)
        reasoning, text = (
            "".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "text")
        )
        if reasoning == _THOUGHT and text.startswith(_ANSWER):
            return form
    return None


def _parses_calls(form: CallFormat, rendering: str, tokenizer: Tokenizer) -> bool:
    """Return whether the format finds every call that the rendering shows, with its arguments."""
    shown = [call for call in _CALLS if (call.parsed_arguments() or {})["key"] in rendering]
    tools = {call.name: _SCHEMA for call in _CALLS}
    expected = Expected(Alphabet(tokenizer.markers, repr(form)), calls=form, tools=tools)
    found: list[list[str]] = []  # Each call's name, and then the pieces of its arguments.
    for kind, text in _parse(expected, rendering, tokenizer):
        if kind == "call":
            found.append([text])
        elif kind == "arguments":
            found[-1].append(text)
    parsed = [(name, ToolCall(name, "".join(pieces)).parsed_arguments()) for name, *pieces in found]
    return all((call.name, call.parsed_arguments()) in parsed for call in shown)


def _parse(expected: Expected, text: str, tokenizer: Tokenizer) -> list[Piece]:
    parser = ReplyParser(expected, Detokenizer(tokenizer, tokenizer.hidden, tokenizer.strips_first_space))
    pieces = [piece for token_id in tokenizer.encode(text) for piece in parser.add(token_id)]
    return pieces + parser.finish(was_cut=False)
