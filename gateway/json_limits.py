"""Parses a client's JSON, after checking that the parser's result will be small enough.

Three bytes of JSON can become a 64-byte Python object, and the parser holds the GIL until it is done. So
the values are counted first, with searches of the bytes.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gateway.limits import MAX_TOKEN_IDS, invalid_field
from mesh.cancellation import raise_if_cancelled

MAX_DEPTH = 128
# Python reads an integer in quadratic time.
MAX_DIGITS = 512
MAX_VALUES = MAX_TOKEN_IDS + 2**17
# A number in a list counts as one value, and takes about 40 bytes. Other kinds add more, by their memory.
STRING_WEIGHT, KEY_WEIGHT, CONTAINER_WEIGHT = 2, 3, 8

# A thread gives up the GIL between two slices, and a refusal reads no further than it must.
_SLICE_BYTES = 2**17
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}:'))
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1


class JsonReader:
    """Parses the JSON of one request. All the texts that it parses share one budget of values."""

    def __init__(self) -> None:
        self._values = 0

    def parse(self, data: bytes, param: str = "") -> Any:
        """Return the value of the UTF-8 JSON in `data`, which is the field `param` or the whole body.

        Raises RequestError past a limit, and ValueError if `data` is not JSON.
        """
        self._check(data, param)
        # Unlike pydantic's parser, this one takes half a surrogate pair, which clients do send.
        return json.loads(data.decode("utf-8-sig", "surrogatepass"))

    def _check(self, data: bytes, param: str) -> None:
        depth, punctuation, field = 0, 0, param
        for outline, strings in _outlines(data):
            raise_if_cancelled()
            marks = np.frombuffer(outline.translate(None, _NOT_PUNCTUATION), np.uint8)
            steps = _DEPTH_STEPS[marks]
            depths = depth + steps.cumsum()
            depth += int(steps.sum())
            # The body's last key so far tells the client which field is at fault.
            if not param and len(colons := np.flatnonzero((marks == ord(":")) & (depths == 1))):
                keys = strings[: np.count_nonzero(marks[: colons[-1]] == ord('"'))]
                field = keys[-1][:40].decode(errors="replace") if keys else ""

            # Each item or entry counts once, by its comma, and the other kinds add their weights.
            weights = STRING_WEIGHT * len(strings) + KEY_WEIGHT * outline.count(b":")
            weights += CONTAINER_WEIGHT * int(np.count_nonzero(steps > 0))
            self._values += outline.count(b",") + weights
            punctuation += len(marks)  # Only what is no JSON has more of it than values.
            if max(self._values, punctuation) > MAX_VALUES:
                raise invalid_field(field, f"A request may have {MAX_VALUES:,} JSON values. Send less")
            if depths.max(initial=0) > MAX_DEPTH:
                raise invalid_field(param, f"It is nested more than {MAX_DEPTH} deep. Flatten it")
            if b"0" * (MAX_DIGITS + 1) in outline.translate(_DIGITS_TO_ZERO):
                raise invalid_field(param, f"A number has more than {MAX_DIGITS} digits. Send it as a string")


def _outlines(data: bytes) -> Iterator[tuple[bytes, list[bytes]]]:
    """Yield each slice of `data` with a single quote in the place of each string, and those strings."""
    carried = b""  # The opening quote of an unfinished string, and the backslash of an unfinished escape.
    for start in range(0, len(data), _SLICE_BYTES):
        piece = carried + data[start : start + _SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts = piece.split(b'"')  # Even parts lie outside strings, and odd parts inside.
        carried = b""
        if len(parts) % 2 == 0:
            unfinished = parts.pop()
            carried = b'"' + unfinished[:40].rstrip(b"\\") + b"\\" * unfinished.endswith(b"\\")
        yield b'"'.join(parts[::2]), parts[1::2]
