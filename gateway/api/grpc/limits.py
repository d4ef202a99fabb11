"""Parses a serialized protobuf request, after checking its field types and sizes on the raw bytes.

The limits are those of `gateway.requests.limits`. Protobuf's parser has none of its own: two bytes of input
can become a message of a hundred bytes, and the parser holds the GIL until it is done. It also treats a field
of the wrong type as unknown, and silently ignores it.
"""

from dataclasses import dataclass
from functools import cache
from typing import TypeVar, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from gateway.requests.limits import UTF8_CONTINUATIONS, ObjectCounter, invalid_field, over_limit, size_limit

# The limit on fields at all depths together, since the limits of nested lists multiply. A packed list counts
# as one field.
MAX_FIELDS = 100_000

M = TypeVar("M", bound=Message)

# The wire types.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIRE_TYPES = {
    **dict.fromkeys((FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES), _DELIMITED),
    FieldDescriptor.TYPE_MESSAGE: _DELIMITED,
    **dict.fromkeys((FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64), _FIXED64),
    **dict.fromkeys((FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_FIXED32), _FIXED32),
    FieldDescriptor.TYPE_SFIXED64: _FIXED64,
    FieldDescriptor.TYPE_SFIXED32: _FIXED32,
}
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}
# Deleting these bytes from a packed list leaves one byte for each varint.
_VARINT_CONTINUATIONS = bytes(range(0x80, 0x100))
_SLICE_BYTES = 2**20


@dataclass(frozen=True, slots=True, eq=False)
class _Field:
    """Caches a field's wire type and limits, because a descriptor's attributes are slow to read."""

    name: str
    wire_type: int
    # `list` or `dict` for a repeated field, or else None. `max_items` limits its length.
    collection: type | None
    max_items: int
    # The limit on a string's characters (if `is_text`) or on a bytes field's bytes.
    max_length: int
    is_text: bool
    message: Descriptor | None
    # Whether the field counts towards MAX_OBJECTS. A request that is nested in another does not.
    is_object: bool


class _InvalidFieldError(Exception):
    """Raised for a protobuf field that has the wrong type or is too large.

    As the error propagates out of nested messages, each level prepends its field name to `path`.
    """

    def __init__(self, reason: str, path: str = "") -> None:
        self.reason, self.path = reason, path


def parse_message(kind: type[M], data: bytes) -> M:
    """Parse `data` as a message of the class `kind`. Raises RequestError for the first invalid field."""
    try:
        _check_message(cast(Descriptor, kind.DESCRIPTOR), data, 0, len(data), MAX_FIELDS, {}, ObjectCounter())
        return kind.FromString(data)
    except _InvalidFieldError as error:
        path, reason = error.path.removeprefix("."), error.reason
    except (DecodeError, IndexError):
        path, reason = "", f"Send a serialized {kind.DESCRIPTOR.name}, whose strings are UTF-8"
    raise invalid_field(path, reason)


def _check_message(
    descriptor: Descriptor,
    data: bytes,
    at: int,
    end: int,
    fields_left: int,
    counts: dict[_Field, int],
    objects: ObjectCounter,
) -> int:
    """Check the field types and sizes of the serialized message in `data[at:end]`, recursively.

    `fields_left` is how many more fields the whole request may contain, and the return value is that number
    less the fields seen here. `counts` (the items so far in each repeated field) and `objects` (the nested
    messages so far) are updated in place. Raises _InvalidFieldError for a field of the wrong type or size,
    and DecodeError or IndexError for malformed bytes. Unknown fields are counted but not checked.
    """
    fields = _fields_of(descriptor)
    while at < end:
        # Nearly every tag and length is one byte, and a call would double the time of the loop.
        if (tag := data[at]) < 0x80:
            at += 1
        else:
            tag, at = _read_varint(data, at)
        field, wire_type = fields.get(tag >> 3), tag & 7
        if wire_type == _DELIMITED:
            if (size := data[at]) < 0x80:
                at += 1
            else:
                size, at = _read_varint(data, at)
        elif wire_type == _VARINT:
            size = _read_varint(data, at)[1] - at
        else:
            size = _FIXED_SIZES.get(wire_type, end)  # Other wire types are not proto3, and fail below.
        start, at = at, at + size
        if at > end:
            raise DecodeError
        if (fields_left := fields_left - 1) < 0:
            raise _InvalidFieldError(f"A request may have {MAX_FIELDS:,} fields in all. Send less")
        if field is None:
            continue

        index = None
        try:
            is_packed = wire_type != field.wire_type
            if is_packed and not (field.collection and wire_type == _DELIMITED):
                raise _InvalidFieldError("It has the wrong type. Build the client from inference.proto")
            if field.collection:
                count = counts.get(field, 0)
                counts[field] = count + (_count_packed(field, data, start, at) if is_packed else 1)
                if counts[field] > field.max_items:
                    raise _InvalidFieldError(over_limit(field.collection, field.max_items))
                index = count
            if field.is_object:
                objects.add()
            if field.message:
                # The parser merges a singular message that comes twice, so its lists add up.
                inner = {} if field.collection else counts
                fields_left = _check_message(field.message, data, start, at, fields_left, inner, objects)
            elif size > field.max_length and not is_packed:
                length = _count(data, start, at, UTF8_CONTINUATIONS) if field.is_text else size
                if length > field.max_length:
                    raise _InvalidFieldError(over_limit(str, field.max_length))
        except ValueError as error:  # Raised by `objects.add`.
            raise _InvalidFieldError(str(error), f".{field.name}") from None
        except _InvalidFieldError as error:
            error.path = f".{field.name}{'' if index is None else f'[{index}]'}{error.path}"
            raise
    return fields_left


@cache
def _fields_of(descriptor: Descriptor) -> dict[int, _Field]:
    """Return the wire type and limits of each field of a message type, by field number."""
    fields = {}
    for field in descriptor.fields:
        message = field.message_type
        is_map = message is not None and message.GetOptions().map_entry
        collection = (dict if is_map else list) if field.is_repeated else None
        # A map entry that has only numbers costs the parser no more than its slot, so it is not inspected.
        is_flat = (
            message
            and is_map
            and not any(_WIRE_TYPES.get(each.type) == _DELIMITED for each in message.fields)
        )
        fields[field.number] = _Field(
            field.name,
            _WIRE_TYPES.get(field.type, _VARINT),
            collection,
            size_limit(field.name, collection) if collection else 1,
            size_limit(field.name, str),
            field.type == FieldDescriptor.TYPE_STRING,
            None if is_flat else message,
            message is not None and not is_map and not message.name.endswith("Request"),
        )
    return fields


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint at `at`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError


def _count_packed(field: _Field, data: bytes, start: int, end: int) -> int:
    """Return the number of items in the packed list in `data[start:end]`."""
    if field.wire_type == _VARINT:
        return _count(data, start, end, _VARINT_CONTINUATIONS)
    return (end - start) // _FIXED_SIZES[field.wire_type]


def _count(data: bytes, start: int, end: int, left_out: bytes) -> int:
    """Count the bytes of `data[start:end]` that are not in `left_out`, without copying them all at once."""
    slices = (data[at : min(at + _SLICE_BYTES, end)] for at in range(start, end, _SLICE_BYTES))
    return sum(len(piece.translate(None, left_out)) for piece in slices)
