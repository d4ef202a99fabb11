"""Provides the cursor through which the tool-call parser reads text that is still being generated.

Each reading method is a generator that yields when it needs more text. Decisions depend only on the
characters, so the result does not depend on how the text was split into tokens.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cache
from typing import TypeVar

from daybreak_core.chat.parsers.formats import FIELD, KEY_CHARACTERS, NAME_CHARACTERS
from daybreak_core.tokenizer.special_tokens import longest_match_pattern

T = TypeVar("T")
# The type of a generator that yields while it waits for text, and then returns a T.
Suspendable = Generator[None, None, T]
Sink = Callable[[str], object]
# Compiled markup. A string item is a literal character, and a pair is a field's name with its pattern.
CompiledMarkup = Sequence[str | tuple[str, re.Pattern[str]]]

# Code points that appear in no text and no MarkerMap. A caller may pass them through a parser as text.
PLACEHOLDERS = range(0xDC00, 0xE000)
SPACE = re.compile(r"\s*")
_MARKER = re.compile("[\ud800-\udbff]")
# Matches where whitespace is optional in markup, since models differ in what they write between tags.
_GAP = re.compile(r"\s+|(?<=>)(?=<)|(?<=[\ud800-\udfff])|(?=[\ud800-\udfff])")
_FIELD_PATTERNS = {
    "name": re.compile(NAME_CHARACTERS + "*"),
    "key": re.compile(KEY_CHARACTERS + "*"),
    "index": re.compile(r"\d*"),
    "type": re.compile(r"\w*"),
}
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_IN_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile('[^"{}[\\]<`\ud800-\udfff]*')


class MarkerMap:
    """Maps each tag token, such as `<tool_call>`, to a one-character stand-in, and back.

    The stand-ins are lone surrogates, which no decoded text contains. So the parser can work on strings and
    still tell a real tag token from ordinary tokens that spell the same text.
    """

    def __init__(self, markers: Mapping[str, int], markup: str) -> None:
        """Assign a placeholder character to each token in `markers` whose string occurs in `markup`.

        In the text that the parser reads, the placeholder replaces the token. The parser can thus tell a real
        `<tool_call>` token from ordinary tokens that spell the same text.

        `markers` maps the strings of the tokenizer's special and added tag tokens to their ids. `markup` is
        any text that contains all the tags of the model's tool-call and reasoning formats.
        """
        used = [text for text in markers if text in markup]
        self.strings = {chr(0xD800 + number): text for number, text in enumerate(used)}
        self.characters = {markers[text]: character for character, text in self.strings.items()}
        self.token_ids = {character: token_id for token_id, character in self.characters.items()}
        self._markers, self._marker = markers, longest_match_pattern(used)
        self._compiled: dict[str, CompiledMarkup] = {}

    def encode(self, markup: str) -> str:
        """Replace each tag token's string, such as `<tool_call>`, with its one-character stand-in.

        Only tags that occurred in the constructor's `markup` have stand-ins. Others are left as they are.
        """
        return self._marker.sub(lambda marker: self.characters[self._markers[marker[0]]], markup)

    def decode(self, text: str) -> str:
        """Replace each one-character stand-in with the string of its tag token, such as `<tool_call>`."""
        return text if text.isascii() else _MARKER.sub(lambda marker: self.strings[marker[0]], text)

    def compile(self, markup: str) -> CompiledMarkup:
        """Compile a markup string such as `<function={name}>` into the pattern that `Scanner` matches.

        Leading whitespace must match exactly, whitespace is optional between words and between tags, and
        trailing whitespace is ignored.
        """
        if markup not in self._compiled:
            text = self.encode(markup)
            items: list[str | tuple[str, re.Pattern[str]]] = []
            for word in filter(None, _GAP.split(text)):
                items += [("", SPACE)] if items else text[: len(text) - len(text.lstrip())]
                for number, piece in enumerate(FIELD.split(word)):
                    items += [(piece, _FIELD_PATTERNS[piece])] if number % 2 else piece
            self._compiled[markup] = items
        return self._compiled[markup]


@cache
def _run_without(characters: str) -> re.Pattern[str]:
    """Return the pattern of a run of text that has none of `characters`, and no stand-in for a token."""
    return re.compile(f"[^{re.escape(characters)}\ud800-\udfff]*")


class Scanner:
    """Implements a cursor over a model's streaming output, which lets a parser look ahead and backtrack.

    Consumed text is retained, and can be rewound over, until the parser calls `take`. Feeding new text does
    not copy the retained text, so a long wait for a closing tag costs only linear time.
    """

    def __init__(self, marker_map: MarkerMap) -> None:
        self._marker_map = marker_map
        # The cursor is at `_text[_at]`. The retained text is `_earlier`, followed by `_text[_start:_at]`.
        self._text, self._start, self._at = "", 0, 0
        self._earlier: list[str] = []
        self._earlier_length = 0
        self.taken_length = 0
        self.ended = False
        self.truncated = False  # Set if a length limit, not the model, ended the output.
        # Set while `until` waits for text: the pattern of the text that it would pass on, and its sink.
        self._passing: tuple[re.Pattern[str], Sink] | None = None

    @property
    def position(self) -> int:
        """The number of characters that have been consumed but not yet committed by `take`."""
        return self._earlier_length + self._at - self._start

    def feed(self, text: str) -> bool:
        """Append newly decoded model output to the text to scan, and return whether to resume the reader.

        Most tokens hold nothing that `until` is waiting for. Those go straight to its sink.
        """
        if text and self._passing and self._passing[0].fullmatch(text):
            self.taken_length += len(text)
            self._passing[1](text)
            return False
        if passed := self._text[self._start : self._at]:
            self._earlier.append(passed)
            self._earlier_length += len(passed)
        self._text, self._start, self._at = self._text[self._at :] + text, 0, 0
        return True

    def advance(self) -> None:
        """Consume the character that `peek` returned."""
        self._at += 1

    def rewind(self, position: int = 0) -> None:
        """Move the cursor back to `position`, counted in characters from the last call of `take`."""
        if position < self._earlier_length:
            pieces = [self._text[self._start :]]
            while position < self._earlier_length:
                pieces.append(self._earlier.pop())
                self._earlier_length -= len(pieces[-1])
            self._text, self._start = "".join(reversed(pieces)), 0
        self._at = self._start + position - self._earlier_length

    def take(self) -> str:
        """Commit and return the text consumed since the previous call.

        The cursor cannot rewind over it again.
        """
        taken = self._text[self._start : self._at]
        if self._earlier:
            taken, self._earlier, self._earlier_length = "".join(self._earlier) + taken, [], 0
        self._start = self._at
        self.taken_length += len(taken)
        return taken

    def discard_rest(self) -> None:
        self._at = len(self._text)
        self.take()

    def peek(self) -> Suspendable[str]:
        """Return the next character without consuming it, or an empty string at the end of the output."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def span(self, run: re.Pattern[str], sink: Sink | None = None) -> Suspendable[str]:
        """Consume characters for as long as the pattern `run` matches, and pass them to `sink`.

        Returns the first character that does not match, without consuming it, or "" at the end of the output.
        """
        while self._at < len(self._text) or not self.ended:
            if self._at == len(self._text):
                yield
                continue
            found = run.match(self._text, self._at)
            assert found is not None
            self._at = found.end()
            if sink:
                sink(found[0])
            if self._at < len(self._text):
                return self._text[self._at]
        return ""

    def accept(self, markup: str) -> Suspendable[dict[str, str] | None]:
        """Consume `markup`, such as `<function={name}>`, if it comes next after any whitespace.

        Returns the text that each placeholder matched, by name. If the markup does not come next, consumes
        nothing and returns None.
        """
        start = self.position
        if compiled := self._marker_map.compile(markup.lstrip()):
            yield from self.span(SPACE)
        if (fields := (yield from self._match(compiled))) is None:
            self.rewind(start)
        return fields

    def is_next(self, *markups: str) -> Suspendable[bool]:
        """Return whether any of these markups comes next after any whitespace, and consume nothing."""
        start = self.position
        for markup in markups:
            if (yield from self.accept(markup)) is not None:
                self.rewind(start)
                return True
        return False

    def until(self, markups: Sequence[str], sink: Sink) -> Suspendable[str | None]:
        """Pass text to `sink` until one of `markups` appears, then consume that markup and return it.

        Returns None if the output ends first. The text before the markup, including any consumed before this
        call, is committed, so `rewind()` goes back to the start of the markup. A tag that truncation cut in
        half is dropped.
        """
        all_compiled = [self._marker_map.compile(markup) for markup in markups]
        others = _run_without("".join([str(compiled[0]) for compiled in all_compiled]))
        self.take()
        may_have_marker = True
        while (yield from self._pass_on(others, sink)):
            for markup, compiled in zip(markups, all_compiled, strict=True):
                if (yield from self._match(compiled)) is not None:
                    return markup
                self.rewind()
            if self.truncated and may_have_marker:
                may_have_marker = False
                if _MARKER.search(self._text, self._at):  # Drop a tag that truncation cut in half.
                    self.discard_rest()
                    break
            self.advance()
            sink(self.take())
        return None

    def json_value(self, sink: Sink) -> Suspendable[None]:
        """Consume one JSON value, valid or not, and pass its text to `sink`.

        A tag or a backtick outside a JSON string ends the value early, even if brackets are still open. Raw
        control characters in a string, such as line breaks, are passed on as JSON escapes.
        """
        if (character := (yield from self.peek())) not in ('"', "{", "["):
            yield from self.span(_IN_SCALAR, sink)
            return
        depth = 0
        while character and character in '"{}[]':
            self.advance()
            sink(character)
            if character == '"':
                yield from self._rest_of_string(sink)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return
            character = yield from self.span(_BETWEEN_STRINGS, sink)

    def _pass_on(self, run: re.Pattern[str], sink: Sink) -> Suspendable[str]:
        """Do as `span` does, but commit the text as it goes. All earlier text must have been committed."""
        self._passing = run, sink
        character = yield from self.span(run, lambda _: sink(self.take()))
        self._passing = None
        return character

    def _rest_of_string(self, sink: Sink) -> Suspendable[None]:
        while character := (yield from self.span(_IN_STRING, sink)):
            self.advance()
            # Models write raw line breaks in strings, which JSON forbids, so control characters are escaped.
            sink(character if character in '"\\' else json.dumps(character)[1:-1])
            if character == '"':
                return
            if character == "\\" and (escaped := (yield from self.peek())):
                self.advance()
                sink(escaped)

    def _match(self, compiled: CompiledMarkup) -> Suspendable[dict[str, str] | None]:
        fields = {}
        for item in compiled:
            if isinstance(item, str):
                if (yield from self.peek()) != item:
                    return None
                self.advance()
                continue
            (name, run), pieces = item, list[str]()
            if not (yield from self.span(run, pieces.append)) or (name and not any(pieces)):
                return None
            fields[name] = "".join(pieces)
        return fields
