"""Encodes replies as JSON, including very long ones that must not hold the GIL for long."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from json.encoder import encode_basestring_ascii

import msgspec
from starlette.responses import Response

from daybreak_core.cancellation import raise_if_cancelled

# Longer lists are encoded in slices, between which a thread can give up the GIL.
SLICE_ITEMS = 4096

# Stands for the text in the event from which an `EventTemplate` is made. No client can guess it.
TEXT_SLOT = secrets.token_hex(16)

_encode_utf8 = msgspec.json.Encoder().encode
_encode_ascii = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> str:
    """Return `value` as compact JSON, in ASCII, since some clients end a line at U+2028 or U+0085."""
    # msgspec is several times faster, but escapes no such character, and rejects a lone surrogate and the
    # subclasses of built-in types.
    try:
        data = _encode_utf8(value)
    except (UnicodeEncodeError, TypeError):
        return _encode_ascii(value)
    return data.decode() if data.isascii() else _encode_ascii(value)


class EventTemplate:
    """Writes the events of a stream that differ only in their text, without encoding the rest again."""

    __slots__ = ("_parts",)

    def __init__(self, event: str) -> None:
        """Make a template from an encoded event that has the string TEXT_SLOT wherever the text goes."""
        self._parts = tuple(event.split(f'"{TEXT_SLOT}"'))

    def fill(self, text: str) -> str:
        return encode_basestring_ascii(text).join(self._parts)


@dataclass(frozen=True)
class EncodedList:
    """Holds a list whose items are already encoded as JSON, so that a shared prefix is encoded only once.

    For example, the `n` choices of a completion all echo the same prompt logprobs. A value that contains an
    `EncodedList` must be serialized with `encode_long`.
    """

    # Each slice is the JSON of up to SLICE_ITEMS items, separated by commas and without brackets.
    slices: tuple[str, ...] = ()

    def extended(self, items: Iterable[object]) -> "EncodedList":
        """Return a new list with this list's items followed by `items`, which are encoded here."""
        slices, rest = list(self.slices), iter(items)
        while batch := list(islice(rest, SLICE_ITEMS)):
            raise_if_cancelled()
            slices.append(encode(batch)[1:-1])
        return EncodedList(tuple(slices))


def encode_long(value: object) -> str:
    """Return the same JSON as `encode`, in short steps between which other threads can take the GIL.

    A worker thread can therefore encode a long reply without stalling the event loop, and can be cancelled.
    """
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
    """Yield the text fragments of a JSON array or object: `opening`, comma-separated items, and `closing`.

    Each of `items` is itself an iterable of text fragments.
    """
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
