"""What a tool's JSON schema says of one argument, for formats in which strings stand bare.

A schema may be invalid here: it is checked only if it is enforced.
"""

from typing import Any
from urllib.parse import unquote

from families.chat import Json
from families.reply_formats import JSON_TYPES

_ANNOTATIONS = {
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable",
    "$comment", "$schema", "$id", "$defs", "definitions",
}  # fmt: skip


def alternatives(schema: object, root: Json) -> list[Json]:
    """Schemas of which a value must fit one, with no annotations and no plain `$ref` or `anyOf`."""
    found, pending, seen = [], [schema], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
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
    for rules in alternatives(parameters, parameters):
        if isinstance(properties := rules.get("properties"), dict) and key in properties:
            return properties[key]
    return True


def types_of(schema: object, root: Json) -> set[str]:
    """The JSON types that it may admit. An integer is a number."""
    return set[str]().union(*map(_types, alternatives(schema, root)))


def bare_strings(schema: object, root: Json) -> list[Json] | None:
    """Its alternatives, if they are strings or null and a grammar can enforce them without quotes."""
    options = alternatives(schema, root)
    is_simple = all(_types(rules) <= {"string", "null"} and _is_plain(rules) for rules in options)
    return options if is_simple and "string" in types_of(schema, root) else None


def listed_values(rules: Json) -> list[Any] | None:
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
    first, *steps = unquote(pointer).split("/")
    node: object = root if first == "#" else None
    for step in steps:
        node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
