"""Generates requests in which one field is oversize, wrongly typed or at its limit.

The REST cases come from the OpenAPI document, and the gRPC cases from the descriptors of inference.proto, so
a new field is covered automatically.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from daybreak.v1 import inference_pb2
from gateway.requests.limits import size_limit

Json = dict[str, Any]

# The size of the values that are far over their limit, or that are large and of the wrong type.
LARGE_CHARACTERS, LARGE_ITEMS = 8 * 2**20, 1_000_000
SIZE_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}
SMALL_VALUES = {"string": "a", "number": 0.5, "boolean": True, "array": [0.5], "object": {"a": 0.5}}
# Fields that an object needs even though they are nullable, and fields that keep an accepted request short.
WANTED_FIELDS = {"content": "a", "output": "a", "max_tokens": 1, "max_output_tokens": 1}


@dataclass(frozen=True)
class Case:
    """Describes one test request, in which a single field is oversize, wrongly typed or at its limit."""

    # A REST path, or a gRPC method's full name.
    route: str
    # The path of the field, such as `messages[].content`, and its own name.
    path: str
    field: str
    # "oversize", "wrong type" or "at limit", and which variant of that it is.
    kind: str
    variant: str
    # Builds the request's body. In an "at limit" case, its argument is the fraction of the limit to fill.
    make: Callable[..., bytes]
    # The number of characters or items in the field.
    size: int = 0

    def __str__(self) -> str:
        return f"{self.route} {self.path}: {self.kind}, {self.variant}"


class RestCases:
    """Yields the cases of every field of every request body in an OpenAPI document."""

    def __init__(self, document: Json) -> None:
        self._document = document

    def __iter__(self) -> Iterator[Case]:
        for route, methods in self._document["paths"].items():
            if body := methods.get("post", {}).get("requestBody"):
                yield from self._cases(
                    route, "", "", body["content"]["application/json"]["schema"], compact_json
                )

    def _cases(
        self, route: str, path: str, field: str, schema: Json, wrap: Callable[[Any], bytes]
    ) -> Iterator[Case]:
        """Yield the cases of one value and of those nested in it. `wrap` builds a body around a value."""

        def case(kind: str, variant: str, value: Callable[..., Any], size: int = 0) -> Case:
            return Case(route, path, field, kind, variant, lambda *fraction: wrap(value(*fraction)), size)

        branches = self._branches(schema)
        if any(not {"type", "enum"} & branch.keys() for branch in branches):
            return  # Any JSON may stand here, within the limits of the body as a whole.
        types = {branch.get("type") for branch in branches}
        for name, value in SMALL_VALUES.items():
            if name not in types and all(value not in branch.get("enum", ()) for branch in branches):
                yield case("wrong type", name, partial(lambda same: same, value))
        if "array" not in types:
            yield case("wrong type", "a long list", lambda: [1] * LARGE_ITEMS, LARGE_ITEMS)
        if not any("maxLength" in branch for branch in branches):
            yield case("wrong type", "a long string", lambda: "a" * LARGE_CHARACTERS, LARGE_CHARACTERS)

        # An item is of the wrong type only if no kind of list that may stand here takes it.
        if items := [branch["items"] for branch in branches if "items" in branch]:
            yield from self._cases(route, f"{path}[]", field, {"anyOf": items}, lambda v: wrap([v]))
        for branch in branches:
            kind = branch.get("type")
            if kind in SIZE_KEYWORDS and not {"enum", "const"} & branch.keys():
                limit, fill = branch[SIZE_KEYWORDS[kind]], partial(self._filled, branch)
                yield case("oversize", f"{kind} of one more", partial(fill, limit + 1), limit + 1)
                if (large := LARGE_CHARACTERS if kind == "string" else LARGE_ITEMS) > limit:
                    yield case("oversize", f"{kind} of {large:,}", partial(fill, large, flat=True), large)
                yield case("at limit", kind, partial(_fill_fraction, fill, limit), limit)
            if kind == "array" and self._branches(branch["items"]) != [{}]:
                yield case(
                    "wrong type",
                    "the last of a full list",
                    partial(self._with_wrong_last_item, branch),
                    limit,
                )
            for name, inner in branch.get("properties", {}).items():
                around = partial(lambda rest, key, v: wrap(rest | {key: v}), self._example(branch), name)
                yield from self._cases(route, f"{path}.{name}".lstrip("."), name, inner, around)

    def _branches(self, schema: Json) -> list[Json]:
        """Return the alternatives that a schema allows, with references and nested unions expanded."""
        if "$ref" in schema:
            return self._branches(self._document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        choices = schema.get("anyOf") or schema.get("oneOf")
        return [each for choice in choices for each in self._branches(choice)] if choices else [schema]

    def _example(self, schema: Json) -> Any:
        """Return a small value that the schema allows."""
        branch = self._branches(schema)[0]
        if values := branch.get("enum") or ("const" in branch and [branch["const"]]):
            return "user" if "user" in values else values[0]
        if branch.get("type") == "array":
            return [self._example(branch["items"])]
        if branch.get("type") != "object":
            return {"string": "a", "boolean": False}.get(branch.get("type"), 1)
        fields = {
            n: each for n, each in branch.get("properties", {}).items() if "enum" not in each or n == "type"
        }
        example = {name: value for name, value in WANTED_FIELDS.items() if name in fields}
        if "summary" in fields:  # The content of a reasoning item is a list.
            example = {}
        if "text" in fields and "type" in fields:
            example["text"] = "a"
        if "prompt" in fields and "messages" in fields:  # /tokenize needs one of the two.
            example["messages"] = self._example(fields["messages"])
        names = [*branch.get("required", ()), *{"type"} & fields.keys()]
        return example | {name: self._example(branch["properties"][name]) for name in names}

    def _filled(self, branch: Json, size: int, flat: bool = False) -> Any:
        """Return a string, list or object with `size` characters, items or keys.

        A `flat` list holds only numbers, so that a million items fit in a request.
        """
        if branch["type"] == "string":
            return "a " * (size // 2) + "a" * (size % 2)
        if branch["type"] == "array":
            return [1 if flat else self._example(branch["items"])] * size
        example = self._example(branch)
        return example | dict.fromkeys(map(str, range(size - len(example))), 1)

    def _with_wrong_last_item(self, branch: Json) -> list[Any]:
        return [*self._filled(branch, branch["maxItems"] - 1), 0.5]


def grpc_cases() -> Iterator[Case]:
    """Yield the cases of every field of every request of the public service."""
    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    for method in service.methods:
        yield from _message_cases(f"/{service.full_name}/{method.name}", "", method.input_type, bytes)


def _message_cases(
    route: str, prefix: str, descriptor: Descriptor, wrap: Callable[[bytes], bytes]
) -> Iterator[Case]:
    for field in descriptor.fields:
        yield from _field_cases(route, prefix + field.name, field, partial(_with_context, wrap, field))


def _field_cases(
    route: str, path: str, field: FieldDescriptor, wrap: Callable[[bytes], bytes]
) -> Iterator[Case]:
    def case(kind: str, variant: str, encoded: Callable[..., bytes], size: int = 0) -> Case:
        return Case(route, path, field.name, kind, variant, lambda *fraction: wrap(encoded(*fraction)), size)

    def sized(name: str, limit: int, large: int, fill: Callable[[int], bytes]) -> Iterator[Case]:
        yield case("oversize", f"{name} of one more", partial(fill, limit + 1), limit + 1)
        if large > limit:
            yield case("oversize", f"{name} of {large:,}", partial(fill, large), large)
        yield case("at limit", name, partial(_fill_fraction, fill, limit), limit)

    number, message = field.number, field.message_type
    is_map = bool(message and message.GetOptions().map_entry)
    is_text = field.type in (field.TYPE_STRING, field.TYPE_BYTES)
    yield case("wrong type", "fixed32", lambda: _varint(number << 3 | 5) + bytes(4))
    if not (is_text or message or field.is_repeated):
        large = LARGE_CHARACTERS
        yield case("wrong type", "a long string", lambda: _delimited(number, b"a" * large), large)
    if is_text:
        limit = size_limit(field.name, str)
        yield from sized(
            "string", limit, LARGE_CHARACTERS, lambda size: _delimited(number, (b"a " * size)[:size])
        )
    if field.is_repeated:
        limit = size_limit(field.name, dict if is_map else list)
        yield from sized("list", limit, LARGE_ITEMS, partial(_repeated, field))
    if message and not is_map:
        path += "[]." if field.is_repeated else "."
        yield from _message_cases(route, path, message, lambda inner: wrap(_delimited(number, inner)))


def _repeated(field: FieldDescriptor, size: int) -> bytes:
    if not field.message_type:
        is_text = field.type == field.TYPE_STRING
        return _delimited(field.number, b"a") * size if is_text else _delimited(field.number, b"\x01" * size)
    if field.message_type.GetOptions().map_entry:
        return b"".join(_delimited(field.number, b"\x08" + _varint(key)) for key in range(size))
    return _delimited(field.number, _context(field.message_type, "")) * size


def _with_context(wrap: Callable[[bytes], bytes], field: FieldDescriptor, encoded: bytes) -> bytes:
    return wrap(_context(field.containing_type, field.name) + encoded)


def _context(descriptor: Descriptor, field: str) -> bytes:
    """Return the serialized sibling fields that make a message valid, so that only `field` is at fault."""
    message = getattr(inference_pb2, descriptor.name)()
    if descriptor.name == "GenerateRequest":
        message.max_tokens = 1
        if field not in ("prompt", "prompt_token_ids", "messages"):
            message.messages.add(role="user", content="a")
    elif descriptor.name == "ChatMessage":
        message.role = "assistant" if field in ("tool_calls", "reasoning") else "user"
    elif descriptor.name in ("Tool", "ToolCall"):
        message.name = "a"
    return message.SerializeToString()


def _delimited(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _fill_fraction(fill: Callable[[int], Any], limit: int, fraction: float) -> Any:
    return fill(int(limit * fraction))


def compact_json(value: Any) -> bytes:
    """Encode a body as JavaScript does: with no spaces, and with non-ASCII characters unescaped."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
