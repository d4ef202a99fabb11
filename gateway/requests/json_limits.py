"""Parses a client's JSON, after checking that the parsed result will be small enough.

Three bytes of JSON can become a 64-byte Python object, and the parser holds the GIL until it is done. So the
values are first counted by searching the raw bytes, one slice at a time. The count works on each slice's
outline: its punctuation and numbers, without the contents of its strings (see `_outlines`).
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from daybreak_core.cancellation import raise_if_cancelled
from gateway.requests.limits import (
    MAX_TEXT_LENGTH,
    MAX_TOKEN_IDS,
    UTF8_CONTINUATIONS,
    invalid_field,
    size_limit,
)

MAX_DEPTH = 128
# The limit on a number's digits, because Python parses an integer in quadratic time.
MAX_DIGITS = 512
MAX_VALUES = MAX_TOKEN_IDS + 2**17
# The limit on the sum of the nesting depths of all items and brackets. Chat templates indent a tool's schema,
# so each of them adds as many spaces to the prompt as it is deep.
MAX_SUMMED_DEPTH = 2**23
# How much each pattern in an outline counts towards MAX_VALUES. The unit is a number in a list, which is
# counted by its comma and takes about 40 bytes. Strings, keys and containers are weighted by the memory that
# they take, and floats and long numbers by their parsing time.
_WEIGHTS = {b",": 1, b'"': 2, b":": 3, b"[": 8, b"{": 8, b"0.": 4, b"0" * 16: 4}
_MAX_WEIGHT = max(_WEIGHTS.values())  # No byte counts for more.

# Other threads can take the GIL between two slices, and a rejected body is read only up to the bad slice.
_SLICE_BYTES = 2**17
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:,'))
_PLAIN_NUMBERS = bytes.maketrans(b"123456789eE", b"000000000..")
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1


class JsonReader:
    """Parses a client's JSON, and rejects JSON that is too large or too deeply nested.

    All the texts given to one reader share a limit of MAX_VALUES values, where a number in a list counts as
    one, and strings and containers as several. A REST request uses one reader for its body, and another for
    the JSON embedded in its strings, such as a schema sent as text.
    """

    def __init__(self) -> None:
        self._values = self._summed_depth = 0

    def parse(self, data: bytes | str, param: str = "") -> Any:
        """Check `data` against the limits, and return its parsed JSON value.

        `data` is the text of the field `param`, or the whole body in UTF-8 if `param` is empty. Raises
        RequestError if a limit is exceeded, and ValueError if `data` is not JSON.
        """
        if param or not (isinstance(data, bytes) and _is_small_and_flat(data)):
            self._check(data, param)
        if isinstance(data, bytes):  # A byte-order mark would double the size of the decoded text.
            data = data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogatepass")
        # Unlike pydantic's parser, the standard one accepts lone surrogates, which clients do send.
        return json.loads(data.removeprefix("\ufeff"))

    def _check(self, data: bytes | str, param: str) -> None:
        """Add `data` to the reader's totals, and raise RequestError if it exceeds a limit."""
        depth, field = 0, param
        # The key and the length so far of a string that is long enough to span whole slices.
        key, text_length = "", 0
        for piece, outline, strings in _outlines(data):
            if strings:
                key, text_length = strings[-1][:40].decode(errors="replace"), 0
            # One emoji makes Python store a text in four bytes per character, so a huge text is rejected
            # before it is decoded.
            elif not outline and len(data) > (limit := max(size_limit(key, str), MAX_TEXT_LENGTH)):
                text_length += _min_characters(piece)
                if text_length > limit:
                    raise invalid_field(
                        field, f"The text after `{key}` has over {limit:,} characters. Send less"
                    )
            punctuation = np.frombuffer(outline.translate(None, _NOT_PUNCTUATION), np.uint8)
            # A list of token ids is nearly all commas, so they are handled as runs between the other marks.
            positions = np.flatnonzero(punctuation != ord(","))
            marks = punctuation[positions]
            commas = np.diff(positions, prepend=-1, append=len(punctuation)) - 1
            steps = _DEPTH_STEPS[marks]
            depths = depth + steps.cumsum()
            self._summed_depth += int(depth * commas[0] + depths.dot(commas[1:] + (steps != 0)))
            depth = int(depths[-1]) if len(depths) else depth
            # Errors name the most recent top-level key of the body as the field at fault.
            if not param and len(colons := np.flatnonzero((marks == ord(":")) & (depths == 1))):
                keys = strings[: np.count_nonzero(marks[: colons[-1]] == ord('"'))]
                field = keys[-1][:40].decode(errors="replace") if keys else ""
            self._add(outline, field)
            if depths.max(initial=0) > MAX_DEPTH:
                raise invalid_field(param, f"It is nested more than {MAX_DEPTH} deep. Flatten it")
            if self._summed_depth > MAX_SUMMED_DEPTH:
                raise invalid_field(
                    field,
                    f"The depths of a request's JSON values may add up to {MAX_SUMMED_DEPTH:,}. Flatten it",
                )
            if b"0" * (MAX_DIGITS + 1) in outline:
                raise invalid_field(param, f"A number has more than {MAX_DIGITS} digits. Send it as a string")
            if depth < 0:  # The text is not JSON, and the parser will fail at this point too.
                break

    def count(self, data: str, param: str) -> None:
        """Add the values in the JSON text `data` to the request's total, without parsing the text.

        Raises RequestError, naming the field `param`, if the total exceeds MAX_VALUES.
        """
        for _, outline, _ in _outlines(data):
            self._add(outline, param)

    def _add(self, outline: bytes, param: str) -> None:
        raise_if_cancelled()
        self._values += sum(weight * outline.count(sign) for sign, weight in _WEIGHTS.items())
        if self._values > MAX_VALUES:
            raise invalid_field(param, f"A request may have {MAX_VALUES:,} JSON values. Send less")


def _is_small_and_flat(body: bytes) -> bool:
    """Return whether a body is sure to be within every limit, as most are. This costs less than counting."""
    return (
        len(body) <= min(MAX_VALUES // _MAX_WEIGHT, MAX_SUMMED_DEPTH // MAX_DEPTH)
        and body.count(b"[") + body.count(b"{") <= MAX_DEPTH
        and b"0" * (MAX_DIGITS + 1) not in body.translate(_PLAIN_NUMBERS)
    )


def _min_characters(piece: bytes) -> int:
    """Return a lower bound on the decoded length of `piece`, a run of raw bytes inside a JSON string."""
    # `\n` and `\\` are one character each. `\uXXXX` counts as none, since it may be half of one.
    # The slice may also begin inside an escape.
    escaping = piece.count(b"\\") - piece.count(b"\\\\") + 5 * piece.count(b"\\u") + 6
    return max(0, len(piece.translate(None, UTF8_CONTINUATIONS)) - escaping)


def _outlines(data: bytes | str) -> Iterator[tuple[bytes, bytes, list[bytes]]]:
    """Split JSON text into fixed-size slices, and yield (slice, outline, strings) for each.

    The outline shows only the slice's structure, so that values can be counted without parsing: each string
    is reduced to one quotation mark, each digit is replaced by 0, and each exponent's letter by a point.
    `strings` lists the JSON strings that end in the slice.
    """
    carried = b""  # The opening quote of an unfinished string, and the backslash of an unfinished escape.
    for start in range(0, len(data), _SLICE_BYTES):
        own = data[start : start + _SLICE_BYTES]
        own = own.encode(errors="replace") if isinstance(own, str) else own
        piece = carried + own
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts = piece.split(b'"')  # Even parts lie outside strings, and odd parts inside.
        carried = b""
        if len(parts) % 2 == 0:
            unfinished = parts.pop()
            carried = b'"' + unfinished[:40].rstrip(b"\\") + b"\\" * unfinished.endswith(b"\\")
        yield own, b'"'.join(parts[::2]).translate(_PLAIN_NUMBERS), parts[1::2]
