"""JSON as it goes on the wire."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from families.chat import Json
from mesh.cancellation import raise_if_cancelled

# Longer lists are encoded in slices, between which a thread can give up the GIL.
SLICE_ITEMS = 4096

# ASCII only: some clients take U+2028 or U+0085 for the end of an event's line.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_long(value: object) -> str:
    """The same JSON, for a thread to write while the event loop runs."""
    raise_if_cancelled()
    if isinstance(value, dict):
        return "{" + ",".join(f"{encode(key)}:{encode_long(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, list):
        return encode(value)
    if len(value) <= SLICE_ITEMS:
        return "[" + ",".join(map(encode_long, value)) + "]"
    slices = (value[start : start + SLICE_ITEMS] for start in range(0, len(value), SLICE_ITEMS))
    return "[" + ",".join(encode(items)[1:-1] for items in slices) + "]"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")
