"""From a reply's tokens to its thinking, its text and its tool calls, as they arrive.

The pieces depend on the tokens alone, so a reply that is replayed gives the same ones.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.formats import JSON_TYPES, CallFormat, Tags, ThinkingFormat
from daybreak_core.chat.parsers.scanner import SPACE, Alphabet, Scanner, Sink, Step
from daybreak_core.chat.parsers.tool_schemas import argument_schema, bare_strings, types_of
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.detokenizer import Detokenizer

Kind = Literal["reasoning", "text", "call", "arguments"]
# Where a prompt leaves the model, as to its thinking.
Place = Literal["before", "inside", "after"]

# How many times over a reply's text may be searched again for calls, on average.
_MAX_REREADS = 4
_SEPARATORS, _BRACES = re.compile(r"[\s,]*"), re.compile(r"[\s}]*")
# Qwen3-Coder's template spells these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Piece(NamedTuple):
    kind: Kind
    text: str  # A call's is its name.


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    alphabet: Alphabet
    thinking: ThinkingFormat | None = None
    place: Place = "after"
    calls: CallFormat | None = None
    # The schemas of the tools that may be called, by name, and the tools whose schemas are enforced.
    tools: Mapping[str, Json] = field(default_factory=dict)
    enforced: Collection[str] = ()
    one_call: bool = False
    # A grammar shapes the text, so calls can only stand in its place.
    text_is_shaped: bool = False
    # Whitespace after the thinking is part of the text.
    keeps_space: bool = False


class ReplyParser:
    def __init__(self, expected: Expected, detokenizer: Detokenizer) -> None:
        self._expected, self._detokenizer = expected, detokenizer
        self._alphabet = expected.alphabet
        self._in = Scanner(expected.alphabet)
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # Held back, since whitespace next to a marker belongs to the marker.
        self._skips_space = False
        self._has_text = False
        self.calls = 0
        self._reread_length = 0
        self.is_thinking = False
        self.is_calling = False  # It is between a trigger and the end of the calls.
        self.is_complete = False  # It has the only call that is allowed.
        self._reader = self._reply()
        next(self._reader, None)

    def add(self, token_id: int, placeholder: str = "") -> list[Piece]:
        """Read one token. A hidden token's `placeholder` shows in the text, but not in thinking or calls."""
        if marker := self._alphabet.characters.get(token_id):
            return self._read(self._detokenizer.finish() + marker)
        in_text = not (self.is_thinking or self.is_calling)
        return self._read(self._detokenizer.add(token_id) + (placeholder if in_text else ""))

    def finish(self, *, was_cut: bool) -> list[Piece]:
        pieces = self._read(self._detokenizer.finish())
        self._in.ended, self._in.was_cut = True, was_cut
        return pieces + self._read("")

    def _read(self, text: str) -> list[Piece]:
        if self.is_complete:
            return []
        self._in.feed(text)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Step[None]:
        expected = self._expected
        if expected.thinking and expected.place != "after":
            yield from self._thinking(expected.thinking)
        frames = [expected.thinking.after_answer, expected.thinking.after_turn] if expected.thinking else []
        frames = list(filter(None, frames))
        triggers = list(expected.calls.triggers if expected.calls else ())
        if expected.text_is_shaped:
            for frame in frames[:1]:
                yield from self._in.accept(frame)
            if not (yield from self._in.comes(*triggers)):
                triggers = []
        while found := (yield from self._in.until(triggers + frames, self._say)):
            if expected.calls and found in triggers:
                self.is_calling = True
                yield from self._calls(expected.calls)
                self.is_calling = False
            if self.is_complete:
                return
        if not self.calls:
            self._emit("text", "".join(self._space))

    def _thinking(self, form: ThinkingFormat) -> Step[None]:
        self.is_thinking = self._expected.place == "inside"
        if (yield from self._in.accept(form.start)) is None and not self.is_thinking:
            return
        self.is_thinking = self._skips_space = True
        calls = self._expected.calls
        triggers = calls.triggers if calls and calls.ends_thinking else ()
        found = yield from self._in.until([*form.ends, *triggers], self._think)
        if found in triggers:
            self._in.rewind()
        self.is_thinking, self._space = False, []
        self._skips_space = not self._expected.keeps_space

    def _calls(self, form: CallFormat) -> Step[None]:
        """After a trigger. What turns out to be no call is left to be text."""
        after_trigger, first = self._in.position, self.calls
        yield from self._in.accept(form.opening)
        while (yield from self._json_call(form) if form.is_json else self._marked_call(form)):
            self._in.take()
            self._skips_space = not self._has_text
            if self._expected.one_call:
                self.is_complete = True
                return
            if form.closing and (yield from self._in.accept(form.closing)) is not None:
                return
            if (yield from self._in.accept(form.between)) is None:
                break
        if self._in.was_cut:
            self._in.discard_rest()
        elif self.calls == first:
            self._reread_from(after_trigger)
            self._say(self._in.take())
        else:
            self._reread_from(0)

    def _reread_from(self, position: int) -> None:
        """Rewind over markup that was no call, since a real call may begin inside it.

        Broken calls nested in one another would each be read to the end of the reply. So once too much
        has been read again, the markup is passed on as text without another search.
        """
        self._reread_length += self._in.position - position
        if self._reread_length <= _MAX_REREADS * (self._in.taken_length + self._in.position):
            self._in.rewind(position)
        else:
            self._say(self._in.take())

    def _json_call(self, form: CallFormat) -> Step[bool]:
        """Arguments that come before the name wait for the object's end. The last of them count."""
        if (yield from self._in.accept("{")) is None:
            return False
        name, held, first = None, None, self.calls
        while (yield from self._in.span(_SEPARATORS)) == '"':
            key = _parsed((yield from self._whole_value()))
            if (yield from self._in.accept(":")) is None:
                break
            is_object = (yield from self._in.span(SPACE)) == "{"
            is_arguments = key in ("arguments", "parameters")
            if is_arguments and is_object and name and held is None and self.calls == first:
                self._begin(name)
                yield from self._in.json_value(self._stream)
                continue
            text = yield from self._whole_value()
            if is_arguments:
                held = text
            elif key == "name" and isinstance(value := _parsed(text), str):
                name = well_formed(value)
        if self.calls == first:
            if not name or (yield from self._in.peek()) != "}":
                return False
            self._begin(name)
            value = _parsed(held := held or "null")
            self._argue(well_formed(value) if isinstance(value, str) and value else held if value else "{}")
        yield from self._in.span(_BRACES)  # Small models write one too many.
        yield from self._end_call(form.tail.removeprefix("}"))
        return True

    def _marked_call(self, form: CallFormat) -> Step[bool]:
        tags = form.tags
        starts = ["{"] if tags is None else [tags.start, *(tags.whole or ())[:1]]
        head = yield from self._in.accept(form.head)
        if head is None or not (yield from self._in.comes(*starts, form.tail)):
            return False
        self._begin(head["name"])
        if tags is None:
            yield from self._json_arguments()
        elif tags.whole and (yield from self._in.accept(tags.whole[0])) is not None:
            yield from self._json_arguments()
            yield from self._in.accept(tags.whole[1])
        else:
            yield from self._tagged_arguments(head["name"], tags, form.tail)
        yield from self._end_call(form.tail)
        return True

    def _end_call(self, tail: str) -> Step[None]:
        if (yield from self._in.accept(tail)) is None and self._in.was_cut:
            self._in.discard_rest()

    def _json_arguments(self) -> Step[None]:
        if (yield from self._in.span(SPACE)) == "{":
            yield from self._in.json_value(self._stream)
        else:
            self._argue("{}")

    def _tagged_arguments(self, name: str, tags: Tags, tail: str) -> Step[None]:
        parameters, is_first = self._expected.tools.get(name, {}), True
        self._argue("{")
        while element := (yield from self._in.accept(tags.start)):
            self._argue(f"{'' if is_first else ', '}{_quoted(element['key'])}: ")
            is_first, schema = False, argument_schema(parameters, element["key"])
            types = types_of(schema, parameters)
            if name in self._expected.enforced and bare_strings(schema, parameters) is None:
                types = set()  # The grammar has it written as JSON, even if it is a string.
            elif "type" in element:
                types = {"string"} if element["type"] == tags.types["string"] else set()
            if types == {"string"}:
                self._argue('"')
                if not (yield from self._value(tags, tail, lambda text: self._argue(_quoted(text)[1:-1]))):
                    return
                self._argue('"')
            else:
                texts: list[str] = []
                if not (yield from self._value(tags, tail, texts.append)):
                    return
                self._argue(_as_json(self._alphabet.spell("".join(texts)), types))
        if not self._in.was_cut or (yield from self._in.comes(tail)):
            self._argue("}")

    def _value(self, tags: Tags, tail: str, sink: Sink) -> Step[bool]:
        """An end tag is part of the value unless another element, or the call's end, follows it."""

        def keep(text: str) -> None:
            if not self._in.was_cut:  # What is still held then may be half an end tag.
                sink(text)

        if tags.padding and (yield from self._in.peek()) == tags.padding:
            self._in.advance()
        while (yield from self._in.until([tags.padding + tags.end, tags.end], keep)):
            if (yield from self._in.comes(tags.start, tail)) or self._in.ended:
                return True
            sink(self._in.take())
        return False

    def _whole_value(self) -> Step[str]:
        texts: list[str] = []
        yield from self._in.json_value(texts.append)
        return self._alphabet.spell("".join(texts))

    def _begin(self, name: str) -> None:
        self.calls += 1
        self._emit("call", name)

    def _stream(self, text: str) -> None:
        self._in.take()
        self._argue(text)

    def _argue(self, text: str) -> None:
        self._emit("arguments", text)

    def _think(self, text: str) -> None:
        self._emit("reasoning", self._trimmed(text))

    def _say(self, text: str) -> None:
        # Only a call could still claim whitespace at the end.
        text = self._trimmed(text, holds=self._expected.calls is not None)
        self._has_text = self._has_text or bool(text)
        self._emit("text", text)

    def _trimmed(self, text: str, *, holds: bool = True) -> str:
        """Return the text that can be given out now, and hold back the whitespace at its end."""
        if self._skips_space:
            text = text.lstrip()
            self._space, self._skips_space = [], not text
        if not (kept := text.rstrip() if holds else text):
            self._space.append(text)
            return ""
        held, self._space = "".join(self._space), [text[len(kept) :]]
        return held + kept

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, self._alphabet.spell(text)))


_INVALID = object()


def _parsed(text: str) -> object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _INVALID


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, types: Collection[str]) -> str:
    """The text itself if it is JSON, unless it is better taken for the bare string that `types` admit."""
    if types and "string" not in types:
        text = _PYTHON_WORDS.get(text.strip(), text)
    kind = JSON_TYPES.get(type(_parsed(text)))
    is_string = kind is None or ("string" in types and (kind == "string" or kind not in types))
    return _quoted(text) if is_string else text.strip()
