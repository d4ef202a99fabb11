"""JSON as it goes on the wire."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from starlette.responses import Response

from daybreak_core.cancellation import raise_if_cancelled

# Longer lists are encoded in slices, between which a thread can give up the GIL.
SLICE_ITEMS = 4096

# ASCII only: some clients take U+2028 or U+0085 for the end of an event's line.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(frozen=True)
class EncodedList:
    """A list whose items are already JSON, so that many lists can share them. `encode_long` writes it."""

    # Each is up to SLICE_ITEMS items with commas between them.
    slices: tuple[str, ...] = ()

    def extended(self, items: Iterable[object]) -> "EncodedList":
        """Return a new list that has `items` after these."""
        slices, rest = list(self.slices), iter(items)
        while batch := list(islice(rest, SLICE_ITEMS)):
            raise_if_cancelled()
            slices.append(encode(batch)[1:-1])
        return EncodedList(tuple(slices))


def encode_long(value: object) -> str:
    """Return the same JSON as `encode`, in short steps, so that a thread can do it beside the event loop."""
    return "".join(_pieces(value))


def _pieces(value: object) -> Iterator[str]:
    raise_if_cancelled()
    if isinstance(value, list) and len(value) > SLICE_ITEMS:
        value = EncodedList().extended(value)
    if isinstance(value, dict):
        members = ([f"{encode(key)}:", *_pieces(item)] for key, item in value.items())
        yield from _separated("{", members, "}")
    elif isinstance(value, list):
        yield from _separated("[", map(_pieces, value), "]")
    elif isinstance(value, EncodedList):
        yield from _separated("[", ([text] for text in value.slices), "]")
    else:
        yield encode(value)


def _separated(opening: str, items: Iterable[Iterable[str]], closing: str) -> Iterator[str]:
    yield opening
    for index, item in enumerate(items):
        if index:
            yield ","
        yield from item
    yield closing


def json_response(
    body: Mapping[str, object], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")
