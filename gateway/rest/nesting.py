"""Measures a JSON body's shape before the parser builds anything of it."""

import json

import numpy as np

from mesh.errors import RequestError

MAX_DEPTH = 128
MAX_CONTAINERS = 2**20
_SLICE_BYTES = 2**20
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_UNINTERESTING = bytes(set(range(256)) - set(b'"[]{}'))


def check_nesting(data: bytes) -> None:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode(errors="replace")
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _UNINTERESTING)
    quotes = depth = containers = 0
    for start in range(0, len(marks), _SLICE_BYTES):
        piece = np.frombuffer(marks[start : start + _SLICE_BYTES], np.uint8)
        quotes_so_far = quotes + np.cumsum(piece == ord('"'))
        steps = np.where(quotes_so_far % 2, 0, _STEPS[piece])
        depths = depth + np.cumsum(steps)
        quotes, depth = int(quotes_so_far[-1]), int(depths[-1])
        containers += int(np.count_nonzero(steps > 0))
        if depths.max() > MAX_DEPTH:
            raise RequestError(f"The body is not valid: it is nested more than {MAX_DEPTH} deep. Flatten it.")
        if containers > MAX_CONTAINERS:
            raise RequestError(f"The body has more than {MAX_CONTAINERS:,} arrays and objects. Send less.")
