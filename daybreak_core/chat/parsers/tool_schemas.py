"""Works out the types of a tool's arguments from the tool's JSON schema.

Tool-call formats that write strings without quotes need the types, to tell "1" from 1. These functions
tolerate invalid schemas, because a schema is validated only if it is enforced.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any
from urllib.parse import unquote

from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.formats import JSON_TYPES

# OpenAPI 3.0 and Swagger 2 allow null with these. OpenAI's Node SDK writes the first for Zod 3.
NULLABLE_KEYWORDS = ("nullable", "x-nullable")
_NULL: Json = {"type": "null"}
_ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$comment", "$schema", "$id", "$defs", "definitions", *NULLABLE_KEYWORDS,
}  # fmt: skip


def is_nullable(schema: object) -> bool:
    """Return whether a JSON schema sets OpenAPI's `nullable` or `x-nullable` to true."""
    return isinstance(schema, dict) and any(schema.get(key) is True for key in NULLABLE_KEYWORDS)


def alternatives(schema: object, root: Json) -> list[Json]:
    """Flatten a JSON schema into a list of alternative schemas, at least one of which a value must match.

    A `$ref`, an `anyOf` or a one-item `allOf` is expanded if the schema has no other constraint. References
    are resolved in `root`. Annotations such as `description` are dropped. A nullable schema adds the
    alternative `{"type": "null"}`.
    """
    found, pending, seen = [], [schema], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        if is_nullable(node):
            pending.append(_NULL)
        rules = {k: v for k, v in node.items() if k not in _ANNOTATIONS} if isinstance(node, dict) else {}
        match list(rules.items()):
            case [("$ref", str(pointer))] if (target := resolved(pointer, root)) is not None:
                pending.append(target)
            case [("anyOf", [_, *_] as options)] | [("allOf", [_] as options)]:
                pending += reversed(options)
            case _:
                found.append(rules)
    return found


def argument_schema(parameters: Json, key: str) -> object:
    """Return the schema of the argument `key`, from the tool's JSON schema `parameters`.

    An undeclared argument gets the schema under `additionalProperties`, or True (any value) if that is not an
    object.
    """
    others: object = True
    for rules in _reachable(parameters, parameters, lambda rules: True):
        if isinstance(properties := rules.get("properties"), dict) and key in properties:
            return properties[key]
        if others is True and isinstance(rules.get("additionalProperties"), dict):
            others = rules["additionalProperties"]
    return others


def types_of(schema: object, root: Json) -> set[str]:
    """Return the names of the JSON types that `schema` may allow, with "integer" reported as "number".

    References are resolved in `root`.
    """

    def has_no_type(rules: Json) -> bool:
        return not rules.keys() & {"type", "enum", "const"}

    schemas = list(_reachable(schema, root, has_no_type))
    typed = [rules for rules in schemas if not (has_no_type(rules) and _members(rules, root))]
    return set[str]().union(*map(_types, typed), ["null"] if any(map(is_nullable, schemas)) else [])


def _reachable(schema: object, root: Json, descends: Callable[[Json], bool]) -> Iterator[Json]:
    """Yield `schema` and, recursively, the schemas that it includes by `$ref`, `anyOf`, `oneOf` or `allOf`.

    The walk goes into a schema only if `descends` returns true for it. References are resolved in `root`.
    """
    pending, seen = [schema], set()
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            yield (rules := node if isinstance(node, dict) else {})
            if descends(rules):
                pending += reversed(_members(rules, root))


def _members(rules: Json, root: Json) -> list[object]:
    """Return the schemas that the schema `rules` directly includes by `$ref`, `anyOf`, `oneOf` or `allOf`."""
    target = resolved(rules["$ref"], root) if isinstance(rules.get("$ref"), str) else None
    lists = (rules[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(rules.get(key), list))
    return [*([] if target is None else [target]), *chain.from_iterable(lists)]


def unquoted_strings(schema: object, root: Json) -> list[Json] | None:
    """Return the alternatives of a simple string schema, or None if `schema` is not one.

    A schema is simple if each alternative is a string or null, constrained at most by a list of values or by
    length limits, and it allows some string. The grammar can enforce such a schema on a tool argument that is
    written without quotes.
    """
    options = alternatives(schema, root)
    is_simple = all(_types(rules) <= {"string", "null"} and _is_plain(rules) for rules in options)
    return options if is_simple and "string" in types_of(schema, root) else None


def listed_values(rules: Json) -> list[Any] | None:
    """Return the values of a schema's `const` or `enum`, or None if it has neither."""
    if "const" in rules:
        return [rules["const"]]
    return rules["enum"] if isinstance(rules.get("enum"), list) else None


def _is_plain(rules: Json) -> bool:
    others = rules.keys() - {"type"}
    if values := listed_values(rules):
        return len(others) == 1 and {JSON_TYPES[type(value)] for value in values} <= _types(rules)
    is_length = (key in ("minLength", "maxLength") and type(rules[key]) is int for key in others)
    return all(is_length) and 0 <= rules.get("minLength", 0) <= rules.get("maxLength", 2**31)


def _types(rules: Json) -> set[str]:
    if named := rules.get("type"):
        names = map(str, named if isinstance(named, list) else [named])
        return {"number" if name == "integer" else name for name in names}
    values = listed_values(rules)
    return {JSON_TYPES[type(value)] for value in values} if values else set(JSON_TYPES.values())


def resolved(pointer: str, root: Json) -> object:
    """Return the part of `root` that a local JSON pointer such as `#/$defs/a` names, or None."""
    first, *steps = unquote(pointer).split("/")
    node: object = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            is_index = step.isdecimal() and len(step) < 10 and int(step) < len(node)
            node = node[int(step)] if is_index else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
