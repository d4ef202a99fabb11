"""Reading a reply that is still arriving, as if it were all there.

Each method is a generator that yields when it needs more text. None decides on anything but the
characters themselves, so the result cannot depend on how they were cut into tokens.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from daybreak_core.chat.parsers.formats import HOLE, KEY_CHARACTERS, NAME_CHARACTERS
from daybreak_core.tokenizer.special_tokens import any_of

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]
# A character stands for itself, and a pair is a hole's name with the pattern that fills it.
Phrase = Sequence[str | tuple[str, re.Pattern[str]]]

# Code points that no text and no Alphabet has. A caller may pass them through a parser, as text.
PLACEHOLDERS = range(0xDC00, 0xE000)
SPACE = re.compile(r"\s*")
_MARKER = re.compile("[\ud800-\udbff]")
# Models differ in the whitespace that they write between tags.
_GAP = re.compile(r"\s+|(?<=>)(?=<)|(?<=[\ud800-\udfff])|(?=[\ud800-\udfff])")
_HOLES = {
    "name": re.compile(NAME_CHARACTERS + "*"),
    "key": re.compile(KEY_CHARACTERS + "*"),
    "index": re.compile(r"\d*"),
    "type": re.compile(r"\w*"),
}
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_IN_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile('[^"{}[\\]<`\ud800-\udfff]*')


class Alphabet:
    """Gives each marker token a character that no text has: half of a surrogate pair."""

    def __init__(self, markers: Mapping[str, int], spellings: str) -> None:
        """Only the markers that occur in `spellings` are told from text."""
        used = [spelling for spelling in markers if spelling in spellings]
        self.spellings = {chr(0xD800 + number): spelling for number, spelling in enumerate(used)}
        self.characters = {markers[spelling]: character for character, spelling in self.spellings.items()}
        self.token_ids = {character: token_id for token_id, character in self.characters.items()}
        self._markers, self._marker = markers, any_of(used)
        self._phrases: dict[str, Phrase] = {}

    def encode(self, spelling: str) -> str:
        return self._marker.sub(lambda marker: self.characters[self._markers[marker[0]]], spelling)

    def spell(self, text: str) -> str:
        return _MARKER.sub(lambda marker: self.spellings[marker[0]], text)

    def phrase(self, spelling: str) -> Phrase:
        """Whitespace is optional inside it, exact at its start, and no part of its end."""
        if spelling not in self._phrases:
            text = self.encode(spelling)
            items: list[str | tuple[str, re.Pattern[str]]] = []
            for word in filter(None, _GAP.split(text)):
                items += [("", SPACE)] if items else text[: len(text) - len(text.lstrip())]
                for number, piece in enumerate(HOLE.split(word)):
                    items += [(piece, _HOLES[piece])] if number % 2 else piece
            self._phrases[spelling] = items
        return self._phrases[spelling]


class Scanner:
    """A cursor over the reply. The text that it has passed is kept until `take`, so that it can rewind.

    No step copies the text that is kept, so a long wait for the end of a phrase costs linear time.
    """

    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        # The cursor is at `_text[_at]`. What it has passed is `_earlier`, followed by `_text[_start:_at]`.
        self._text, self._start, self._at = "", 0, 0
        self._earlier: list[str] = []
        self._earlier_length = 0
        self.taken_length = 0
        self.ended = False
        self.was_cut = False  # It ended at a limit, and not where the model chose.

    @property
    def position(self) -> int:
        """The number of characters passed since the last `take`."""
        return self._earlier_length + self._at - self._start

    def feed(self, text: str) -> None:
        """Append text that has arrived."""
        if passed := self._text[self._start : self._at]:
            self._earlier.append(passed)
            self._earlier_length += len(passed)
        self._text, self._start, self._at = self._text[self._at :] + text, 0, 0

    def advance(self) -> None:
        """Pass the character that `peek` returned."""
        self._at += 1

    def rewind(self, position: int = 0) -> None:
        """Go back to a `position` that was read since the last `take`."""
        if position < self._earlier_length:
            pieces = [self._text[self._start :]]
            while position < self._earlier_length:
                pieces.append(self._earlier.pop())
                self._earlier_length -= len(pieces[-1])
            self._text, self._start = "".join(reversed(pieces)), 0
        self._at = self._start + position - self._earlier_length

    def take(self) -> str:
        """Return the text that has been passed, and forget it."""
        taken = self._text[self._start : self._at]
        if self._earlier:
            taken, self._earlier, self._earlier_length = "".join(self._earlier) + taken, [], 0
        self._start = self._at
        self.taken_length += len(taken)
        return taken

    def discard_rest(self) -> None:
        self._at = len(self._text)
        self.take()

    def peek(self) -> Step[str]:
        """Return the next character, or an empty string at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def span(self, run: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Pass a run of like characters. Returns the one after it."""
        while (yield from self.peek()):
            found = run.match(self._text, self._at)
            assert found is not None
            self._at = found.end()
            if sink:
                sink(found[0])
            if self._at < len(self._text):
                return self._text[self._at]
        return ""

    def accept(self, spelling: str) -> Step[dict[str, str] | None]:
        """Pass any whitespace and the phrase, and give its holes. If it is not next, nothing is passed."""
        start = self.position
        if phrase := self._alphabet.phrase(spelling.lstrip()):
            yield from self.span(SPACE)
        if (holes := (yield from self._match(phrase))) is None:
            self.rewind(start)
        return holes

    def comes(self, *spellings: str) -> Step[bool]:
        start = self.position
        for spelling in spellings:
            if (yield from self.accept(spelling)) is not None:
                self.rewind(start)
                return True
        return False

    def until(self, spellings: Sequence[str], sink: Sink) -> Step[str | None]:
        """Take text into `sink`, then pass the first of these phrases that comes, and say which."""
        phrases = [self._alphabet.phrase(spelling) for spelling in spellings]
        firsts = re.escape("".join(str(phrase[0]) for phrase in phrases))
        others = re.compile(f"[^{firsts}\ud800-\udfff]*")
        self.take()
        may_have_marker = True
        while (yield from self.span(others, lambda _: sink(self.take()))):
            for spelling, phrase in zip(spellings, phrases, strict=True):
                if (yield from self._match(phrase)) is not None:
                    return spelling
                self.rewind()
            if self.was_cut and may_have_marker:
                may_have_marker = False
                if _MARKER.search(self._text, self._at):  # Half a tag is no text.
                    self.discard_rest()
                    break
            self.advance()
            sink(self.take())
        return None

    def json_value(self, sink: Sink) -> Step[None]:
        """Pass one value, however broken. Outside its strings, any markup ends it."""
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

    def _rest_of_string(self, sink: Sink) -> Step[None]:
        while character := (yield from self.span(_IN_STRING, sink)):
            self.advance()
            # Models write line breaks as they are, which JSON forbids.
            sink(character if character in '"\\' else json.dumps(character)[1:-1])
            if character == '"':
                return
            if character == "\\" and (escaped := (yield from self.peek())):
                self.advance()
                sink(escaped)

    def _match(self, phrase: Phrase) -> Step[dict[str, str] | None]:
        holes = {}
        for item in phrase:
            if isinstance(item, str):
                if (yield from self.peek()) != item:
                    return None
                self.advance()
                continue
            (name, run), pieces = item, list[str]()
            if not (yield from self.span(run, pieces.append)) or (name and not any(pieces)):
                return None
            holes[name] = "".join(pieces)
        return holes
