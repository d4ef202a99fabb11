"""Detects which tool-call parser and reasoning parser a model needs, from the model's chat template.

A template renders earlier assistant turns in the same syntax that the model generates. So detection renders
sample turns, and picks the first format that parses them correctly. Looking for tags alone is not enough,
because different formats share some tags.
"""

import re
from collections.abc import Sequence

from daybreak_core.chat.messages import Json, Message, ToolCall
from daybreak_core.chat.parsers.formats import (
    REASONING_FORMATS,
    TOOL_CALL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from daybreak_core.chat.parsers.parser import OutputParser, ParsedDelta, ParserConfig
from daybreak_core.chat.parsers.scanner import MarkerMap
from daybreak_core.tokenizer.detokenizer import Detokenizer
from daybreak_core.tokenizer.tokenizer import Tokenizer

_REASONING, _ANSWER = "probe_thought", "probe_answer"
_CALLS = (
    ToolCall("lookup", '{"key": "probe_first", "count": 3}', "call00001"),
    ToolCall("search", '{"key": "probe_second"}', "call00002"),
)
_SCHEMA: Json = {"properties": {"key": {"type": "string"}, "count": {"type": "integer"}}}
# Matches the probe's reasoning between a pair of tags of any name, such as `<seed:think>`.
_TAGGED_REASONING = re.compile(rf"(<([^<>/\s]+)>)\s*{_REASONING}\s*(</\2>)\s*{_ANSWER}")

# The assistant messages that a template is probed with. Some templates refuse several calls in one message.
TOOL_CALL_PROBES = [Message("assistant", (), tool_calls=_CALLS[:count]) for count in (1, 2)]
REASONING_PROBE = Message("assistant", (_ANSWER,), reasoning=_REASONING)


def detect_tool_call_format(
    source: str, renderings: Sequence[str], tokenizer: Tokenizer
) -> ToolCallFormat | None:
    """Return the tool-call format that a chat template uses, or None if no known format fits.

    `source` is the template's text. `renderings` holds the prompts that the template rendered for sample
    chats with tool calls, one for each message of TOOL_CALL_PROBES. The first format wins whose markers
    appear in those texts and that parses whichever sample calls were rendered.
    """
    text = source + "".join(renderings)
    for form in TOOL_CALL_FORMATS.values():
        # A template that renders no calls, such as Granite 3's, is recognized by its markers alone.
        is_named = form.signature in text and form.triggers[0] in text
        if is_named and all(_parses_calls(form, rendering, tokenizer) for rendering in renderings):
            return form
    return None


def detect_reasoning_format(source: str, rendering: str, tokenizer: Tokenizer) -> ReasoningFormat | None:
    """Return the reasoning format that a chat template uses, or None if none is found.

    `source` is the template's text. `rendering` is the prompt that the template rendered for a sample chat
    whose last message, REASONING_PROBE, contains reasoning. If the template drops that reasoning, the first
    known format whose end tag it contains is returned. If it puts the reasoning between unknown tags, a new
    format is made from those tags.
    """
    forms = [form for form in REASONING_FORMATS.values() if form.ends[-1] in source + rendering]
    _, reasoning_probe, after = rendering.partition(_REASONING)
    if not reasoning_probe:  # Many templates drop the reasoning of earlier turns.
        return forms[0] if forms else None
    if tags := _TAGGED_REASONING.search(rendering):
        forms.append(ReasoningFormat(tags[1], (tags[3],)))
    for form in forms:
        config = ParserConfig(MarkerMap(tokenizer.markers, repr(form)), form, "inside")
        pieces = _parse(config, reasoning_probe + after, tokenizer)
        reasoning, text = (
            "".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "text")
        )
        if reasoning == _REASONING and text.startswith(_ANSWER):
            return form
    return None


def _parses_calls(form: ToolCallFormat, rendering: str, tokenizer: Tokenizer) -> bool:
    """Return whether the tool-call format `form` correctly parses the sample calls in a rendered prompt.

    Each sample call that appears in `rendering` must come back with the right name and arguments.
    """
    shown = [call for call in _CALLS if (call.parsed_arguments() or {})["key"] in rendering]
    tools = {call.name: _SCHEMA for call in _CALLS}
    config = ParserConfig(MarkerMap(tokenizer.markers, repr(form)), tool_call_format=form, tools=tools)
    found: list[list[str]] = []  # Each call's name, and then the pieces of its arguments.
    for kind, text in _parse(config, rendering, tokenizer):
        if kind == "call":
            found.append([text])
        elif kind == "arguments":
            found[-1].append(text)
    parsed = [(name, ToolCall(name, "".join(pieces)).parsed_arguments()) for name, *pieces in found]
    return all((call.name, call.parsed_arguments()) in parsed for call in shown)


def _parse(config: ParserConfig, text: str, tokenizer: Tokenizer) -> list[ParsedDelta]:
    parser = OutputParser(
        config, Detokenizer(tokenizer, tokenizer.skipped_token_ids, tokenizer.strips_first_space)
    )
    pieces = [piece for token_id in tokenizer.encode(text) for piece in parser.add(token_id)]
    return pieces + parser.finish(truncated=False)
