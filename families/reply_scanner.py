"""Reading a reply that is still arriving, as if it were all there.

Each method is a generator that yields when it needs more text. None decides on anything but the
characters themselves, so the result cannot depend on how they were cut into tokens.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from families.reply_formats import HOLE, KEY_CHARACTERS, NAME_CHARACTERS
from families.spellings import any_of

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]
# A character stands for itself, and a pair is a hole's name with the pattern that fills it.
Phrase = Sequence[str | tuple[str, re.Pattern[str]]]

SPACE = re.compile(r"\s*")
_MARKER = re.compile("[\ud800-\udfff]")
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
    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        # What has not been taken. Setting `at` to an earlier value goes back, until the next `take`.
        self.text, self.at = "", 0
        self.ended = False
        self.was_cut = False  # It ended at a limit, and not where the model chose.

    def take(self) -> str:
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def discard_rest(self) -> None:
        self.text, self.at = "", 0

    def peek(self) -> Step[str]:
        """Empty at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def span(self, run: re.Pattern[str], sink: Sink | None = None) -> Step[str]:
        """Pass a run of like characters. Returns the one after it."""
        while (yield from self.peek()):
            found = run.match(self.text, self.at)
            assert found is not None
            self.at = found.end()
            if sink:
                sink(found[0])
            if self.at < len(self.text):
                return self.text[self.at]
        return ""

    def accept(self, spelling: str) -> Step[dict[str, str] | None]:
        """Pass any whitespace and the phrase, and give its holes. If it is not next, nothing is passed."""
        start = self.at
        if phrase := self._alphabet.phrase(spelling.lstrip()):
            yield from self.span(SPACE)
        if (holes := (yield from self._match(phrase))) is None:
            self.at = start
        return holes

    def comes(self, *spellings: str) -> Step[bool]:
        start = self.at
        for spelling in spellings:
            if (yield from self.accept(spelling)) is not None:
                self.at = start
                return True
        return False

    def until(self, spellings: Sequence[str], sink: Sink) -> Step[str | None]:
        """Take text into `sink`, then pass the first of these phrases that comes, and say which."""
        phrases = [self._alphabet.phrase(spelling) for spelling in spellings]
        firsts = re.escape("".join(str(phrase[0]) for phrase in phrases))
        others = re.compile(f"[^{firsts}\ud800-\udfff]*")
        self.take()
        while (yield from self.span(others, lambda _: sink(self.take()))):
            for spelling, phrase in zip(spellings, phrases, strict=True):
                if (yield from self._match(phrase)) is not None:
                    return spelling
                self.at = 0
            if self.was_cut and _MARKER.search(self.text):  # Half a tag is no text.
                self.discard_rest()
            else:
                self.at = 1
                sink(self.take())
        return None

    def json_value(self, sink: Sink) -> Step[None]:
        """Pass one value, however broken. Outside its strings, any markup ends it."""
        if (character := (yield from self.peek())) not in ('"', "{", "["):
            yield from self.span(_IN_SCALAR, sink)
            return
        depth = 0
        while character and character in '"{}[]':
            self.at += 1
            sink(character)
            if character == '"':
                yield from self._rest_of_string(sink)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return
            character = yield from self.span(_BETWEEN_STRINGS, sink)

    def _rest_of_string(self, sink: Sink) -> Step[None]:
        while character := (yield from self.span(_IN_STRING, sink)):
            self.at += 1
            # Models write line breaks as they are, which JSON forbids.
            sink(character if character in '"\\' else json.dumps(character)[1:-1])
            if character == '"':
                return
            if character == "\\" and (escaped := (yield from self.peek())):
                self.at += 1
                sink(escaped)

    def _match(self, phrase: Phrase) -> Step[dict[str, str] | None]:
        holes = {}
        for item in phrase:
            if isinstance(item, str):
                if (yield from self.peek()) != item:
                    return None
                self.at += 1
                continue
            (name, run), start = item, self.at
            if not (yield from self.span(run)) or (name and self.at == start):
                return None
            holes[name] = self.text[start : self.at]
        return holes
