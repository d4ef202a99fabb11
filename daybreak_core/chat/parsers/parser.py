"""Implements the streaming tool-call and reasoning parser.

The result depends only on the token ids. So when an interrupted stream is resumed, parsing its earlier tokens
again gives the same deltas.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.formats import JSON_TYPES, ArgumentTags, ReasoningFormat, ToolCallFormat
from daybreak_core.chat.parsers.scanner import SPACE, MarkerMap, Scanner, Sink, Suspendable
from daybreak_core.chat.parsers.tool_schemas import argument_schema, types_of, unquoted_strings
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.detokenizer import Detokenizer

DeltaKind = Literal["reasoning", "text", "call", "arguments"]
# Where the prompt ends, relative to the model's reasoning.
ReasoningState = Literal["before", "inside", "after"]

# Limits backtracking: on average, each character of the output is rescanned at most this many times.
_MAX_RESCANS = 4
_SEPARATORS, _BRACES = re.compile(r"[\s,]*"), re.compile(r"[\s}]*")
# Qwen3-Coder's template writes these values as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ParsedDelta(NamedTuple):
    """Holds one increment of parsed output: reasoning, text, the start of a tool call, or its arguments."""

    kind: DeltaKind
    text: str  # For the kind "call", this is the tool's name.


@dataclass(frozen=True)
class ParserConfig:
    """Holds one request's tool-call format, reasoning format and tools, for the parser and the grammar."""

    marker_map: MarkerMap
    reasoning_format: ReasoningFormat | None = None
    reasoning_state: ReasoningState = "after"
    tool_call_format: ToolCallFormat | None = None
    # The schemas of the tools that may be called, by name, and the tools whose schemas are enforced.
    tools: Mapping[str, Json] = field(default_factory=dict)
    enforced_tools: Collection[str] = ()
    one_call: bool = False
    # Set if structured output constrains the text. Tool calls may then replace the text, but not follow it.
    has_structured_output: bool = False
    # Set if whitespace after the reasoning belongs to the text, and is not stripped.
    keeps_space: bool = False


class OutputParser:
    """Splits one generated sequence into reasoning, text and tool calls, a token at a time.

    The parsing is one generator, `_parse_output`, which is suspended whenever it runs out of text and is
    resumed by `add` and `finish`.
    """

    def __init__(self, config: ParserConfig, detokenizer: Detokenizer) -> None:
        self._config, self._detokenizer = config, detokenizer
        self._marker_map = config.marker_map
        self._scanner = Scanner(config.marker_map)
        self._pieces: list[ParsedDelta] = []
        self._space: list[str] = []  # Held back, since whitespace next to a marker is dropped.
        self._skips_space = False
        self._has_text = False
        self.num_calls = 0
        self._rescanned_length = 0
        self.is_reasoning = False
        self.is_calling = False  # True from a tool-call trigger to the end of the calls.
        self.is_complete = False  # True once the only permitted tool call has been parsed.
        self._reader = self._parse_output()
        next(self._reader, None)

    def add(self, token_id: int, placeholder: str = "") -> list[ParsedDelta]:
        """Parse one generated token, and return the reasoning, text or tool-call deltas that are ready.

        `placeholder` is text that stands in for a special token that the detokenizer skips, so that a stop
        string can match the token. It is added to the answer's text, but not to reasoning or tool calls. Once
        `is_complete` is set, further tokens give no deltas.
        """
        if marker := self._marker_map.characters.get(token_id):
            return self._read(self._detokenizer.finish() + marker)
        in_text = not (self.is_reasoning or self.is_calling)
        return self._read(self._detokenizer.add(token_id) + (placeholder if in_text else ""))

    def finish(self, *, truncated: bool) -> list[ParsedDelta]:
        """Tell the parser that the output has ended, and return the deltas of any buffered text.

        `truncated` means that a length limit ended the output. A half-written tag is then dropped.
        """
        pieces = self._read(self._detokenizer.finish())
        self._scanner.ended, self._scanner.truncated = True, truncated
        return pieces + self._read("")

    def _read(self, text: str) -> list[ParsedDelta]:
        if self.is_complete:
            return []
        if self._scanner.feed(text):
            next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _parse_output(self) -> Suspendable[None]:
        config = self._config
        if config.reasoning_format and config.reasoning_state != "after":
            yield from self._reasoning(config.reasoning_format)
        closers = (
            [config.reasoning_format.after_answer, config.reasoning_format.after_turn]
            if config.reasoning_format
            else []
        )
        closers = list(filter(None, closers))
        triggers = list(config.tool_call_format.triggers if config.tool_call_format else ())
        if config.has_structured_output:
            for closer in closers[:1]:
                yield from self._scanner.accept(closer)
            if not (yield from self._scanner.is_next(*triggers)):
                triggers = []
        while found := (yield from self._scanner.until(triggers + closers, self._emit_text)):
            if config.tool_call_format and found in triggers:
                self.is_calling = True
                yield from self._calls(config.tool_call_format)
                self.is_calling = False
            if self.is_complete:
                return
        if not self.num_calls:
            self._emit("text", "".join(self._space))

    def _reasoning(self, form: ReasoningFormat) -> Suspendable[None]:
        self.is_reasoning = self._config.reasoning_state == "inside"
        if (yield from self._scanner.accept(form.start)) is None and not self.is_reasoning:
            return
        self.is_reasoning = self._skips_space = True
        calls = self._config.tool_call_format
        triggers = calls.triggers if calls and calls.ends_reasoning else ()
        found = yield from self._scanner.until([*form.ends, *triggers], self._emit_reasoning)
        if found in triggers:
            self._scanner.rewind()
        self.is_reasoning, self._space = False, []
        self._skips_space = not self._config.keeps_space

    def _calls(self, form: ToolCallFormat) -> Suspendable[None]:
        """Parse and emit the tool calls that follow an opening tag such as `<tool_call>`.

        If no valid call follows, the tag is emitted as ordinary text, unless a length limit cut the output
        short: then the tag and the rest are dropped. With `one_call`, parsing stops after the first call.
        """
        after_trigger, first = self._scanner.position, self.num_calls
        yield from self._scanner.accept(form.opening)
        while (yield from self._json_call(form) if form.is_json else self._markup_call(form)):
            self._scanner.take()
            self._skips_space = not self._has_text
            if self._config.one_call:
                self.is_complete = True
                return
            if form.closing and (yield from self._scanner.accept(form.closing)) is not None:
                return
            if (yield from self._scanner.accept(form.between)) is None:
                break
        if self._scanner.truncated:
            self._scanner.discard_rest()
        elif self.num_calls == first:
            self._rescan_from(after_trigger)
            self._emit_text(self._scanner.take())
        else:
            self._rescan_from(0)

    def _rescan_from(self, position: int) -> None:
        """Rewind to `position` after a failed tool-call parse, to look for a call in the skipped text.

        Nested broken calls could each be scanned to the end of the output, in quadratic time. So once too
        much text has been rescanned, the skipped text is emitted as ordinary text instead.
        """
        self._rescanned_length += self._scanner.position - position
        if self._rescanned_length <= _MAX_RESCANS * (self._scanner.taken_length + self._scanner.position):
            self._scanner.rewind(position)
        else:
            self._emit_text(self._scanner.take())

    def _json_call(self, form: ToolCallFormat) -> Suspendable[bool]:
        """Parse a tool call of the form `{"name": ..., "arguments": ...}`, and return whether there was one.

        If the name comes first and the arguments are an object, they are streamed. Otherwise the arguments
        are buffered until the object ends, and the last "arguments" key wins.
        """
        if (yield from self._scanner.accept("{")) is None:
            return False
        name, held, first = None, None, self.num_calls
        while (yield from self._scanner.span(_SEPARATORS)) == '"':
            key = _parsed((yield from self._whole_value()))
            if (yield from self._scanner.accept(":")) is None:
                break
            is_object = (yield from self._scanner.span(SPACE)) == "{"
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and is_object and name and held is None and self.num_calls == first:
                self._begin_call(name)
                yield from self._scanner.json_value(self._stream_arguments)
                continue
            text = yield from self._whole_value()
            if is_arguments:
                held = text
            elif key == "name" and isinstance(value := _parsed(text), str):
                name = well_formed(value)
        if self.num_calls == first:
            if not name or (yield from self._scanner.peek()) != "}":
                return False
            self._begin_call(name)
            value = _parsed(held := held or "null")
            self._emit_arguments(
                well_formed(value) if isinstance(value, str) and value else held if value else "{}"
            )
        yield from self._scanner.span(_BRACES)  # Small models write one closing brace too many.
        yield from self._end_call(form.tail.removeprefix("}"))
        return True

    def _markup_call(self, form: ToolCallFormat) -> Suspendable[bool]:
        """Parse a tool call that has its name outside any JSON, as in `<function=name>`, and emit it.

        Returns whether a call was found.
        """
        tags = form.tags
        starts = ["{"] if tags is None else [tags.start, *(tags.whole or ())[:1]]
        head = yield from self._scanner.accept(form.head)
        if head is None or not (yield from self._scanner.is_next(*starts, form.tail)):
            return False
        self._begin_call(head["name"])
        if tags is None:
            yield from self._json_arguments()
        elif tags.whole and (yield from self._scanner.accept(tags.whole[0])) is not None:
            yield from self._json_arguments()
            yield from self._scanner.accept(tags.whole[1])
        else:
            yield from self._tagged_arguments(head["name"], tags, form.tail)
        yield from self._end_call(form.tail)
        return True

    def _end_call(self, tail: str) -> Suspendable[None]:
        if (yield from self._scanner.accept(tail)) is None and self._scanner.truncated:
            self._scanner.discard_rest()

    def _json_arguments(self) -> Suspendable[None]:
        if (yield from self._scanner.span(SPACE)) == "{":
            yield from self._scanner.json_value(self._stream_arguments)
        else:
            self._emit_arguments("{}")

    def _tagged_arguments(self, name: str, tags: ArgumentTags, tail: str) -> Suspendable[None]:
        """Parse the XML-like argument elements of a call to the tool `name`, and emit them as a JSON object.

        This generator yields whenever it needs more text. The closing brace is left out in two cases: the
        output stops in the middle of a value, or a length limit cuts the output off before `tail`, the markup
        that ends the call. If the model itself stops between arguments, the brace is emitted.
        """
        parameters, is_first = self._config.tools.get(name, {}), True
        self._emit_arguments("{")
        while element := (yield from self._scanner.accept(tags.start)):
            self._emit_arguments(f"{'' if is_first else ', '}{_quoted(element['key'])}: ")
            is_first, schema = False, argument_schema(parameters, element["key"])
            types = types_of(schema, parameters)
            if name in self._config.enforced_tools and unquoted_strings(schema, parameters) is None:
                types = set()  # The grammar forces JSON here, even for a string.
            elif "type" in element:
                types = {"string"} if element["type"] == tags.types["string"] else set()
            if types == {"string"}:
                self._emit_arguments('"')
                if not (
                    yield from self._value(tags, tail, lambda text: self._emit_arguments(_quoted(text)[1:-1]))
                ):
                    return
                self._emit_arguments('"')
            else:
                texts: list[str] = []
                if not (yield from self._value(tags, tail, texts.append)):
                    return
                self._emit_arguments(_as_json(self._marker_map.decode("".join(texts)), types))
        if not self._scanner.truncated or (yield from self._scanner.is_next(tail)):
            self._emit_arguments("}")

    def _value(self, tags: ArgumentTags, tail: str, sink: Sink) -> Suspendable[bool]:
        """Pass the text of one XML-like tool argument to `sink`, and return whether its end tag was found.

        An end tag ends the value only before another argument, the call's closing markup `tail`, or the end
        of the output. Otherwise the tag is part of the value.
        """

        def keep(text: str) -> None:
            if (
                not self._scanner.truncated
            ):  # After truncation, the text still buffered may be half an end tag.
                sink(text)

        if tags.padding and (yield from self._scanner.peek()) == tags.padding:
            self._scanner.advance()
        while (yield from self._scanner.until([tags.padding + tags.end, tags.end], keep)):
            if (yield from self._scanner.is_next(tags.start, tail)) or self._scanner.ended:
                return True
            sink(self._scanner.take())
        return False

    def _whole_value(self) -> Suspendable[str]:
        texts: list[str] = []
        yield from self._scanner.json_value(texts.append)
        return self._marker_map.decode("".join(texts))

    def _begin_call(self, name: str) -> None:
        self.num_calls += 1
        self._emit("call", name)

    def _stream_arguments(self, text: str) -> None:
        self._scanner.take()
        self._emit_arguments(text)

    def _emit_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _emit_reasoning(self, text: str) -> None:
        self._emit("reasoning", self._trimmed(text))

    def _emit_text(self, text: str) -> None:
        # Trailing whitespace is held back only if a tool call could follow it.
        text = self._trimmed(text, holds=self._config.tool_call_format is not None)
        self._has_text = self._has_text or bool(text)
        self._emit("text", text)

    def _trimmed(self, text: str, *, holds: bool = True) -> str:
        """Return the part of `text` that can be streamed now, preceded by any whitespace buffered earlier.

        Leading whitespace may be dropped after a reasoning or tool-call tag. If `holds` is true, trailing
        whitespace is buffered, because it must be dropped if such a tag comes next.
        """
        if self._skips_space:
            text = text.lstrip()
            self._space, self._skips_space = [], not text
        if not (kept := text.rstrip() if holds else text):
            self._space.append(text)
            return ""
        held, self._space = "".join(self._space), [text[len(kept) :]]
        return held + kept

    def _emit(self, kind: DeltaKind, text: str) -> None:
        if text:
            self._pieces.append(ParsedDelta(kind, self._marker_map.decode(text)))


_INVALID = object()


def _parsed(text: str) -> object:
    """Return the value of a JSON text, or `_INVALID`. NaN and Infinity are invalid."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _INVALID


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, types: Collection[str]) -> str:
    """Convert a tool argument that the model wrote without quotes into JSON text.

    `types` holds the JSON types that the argument's schema allows. Invalid JSON is quoted as a string. If
    strings are allowed, valid JSON is quoted too, unless it has one of the other allowed types. If `types` is
    not empty and excludes strings, Python's True, False and None are accepted as JSON's words.
    """
    if types and "string" not in types:
        text = _PYTHON_WORDS.get(text.strip(), text)
    kind = JSON_TYPES.get(type(_parsed(text)))
    is_string = kind is None or ("string" in types and (kind == "string" or kind not in types))
    return _quoted(text) if is_string else text.strip()
