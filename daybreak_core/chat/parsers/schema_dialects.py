"""Rewrites a client's JSON schema into the dialect that llguidance enforces.

llguidance silently skips any keyword that it does not know, or that is newer than the schema's `$schema`.
Without the rewrite, the grammar could therefore forbid a valid value or allow an invalid one.
"""

from typing import Any
from urllib.parse import unquote

from daybreak_core.chat.messages import Json
from daybreak_core.chat.parsers.tool_schemas import NULLABLE_KEYWORDS, is_nullable, resolved

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS_OR_LISTS = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf",
)  # fmt: skip
# These say where a schema or its definitions are, so they stay in place when its rules move into an `anyOf`.
_LOCATORS = ("$defs", "definitions", "$id", "$anchor")
# Rules from draft 3 and from Ajv.
_UNENFORCEABLE = (
    "disallow", "extends", "formatMinimum", "formatMaximum", "formatExclusiveMinimum",
    "formatExclusiveMaximum",
)  # fmt: skip
_ENCODINGS = {
    "base64": "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}(?:==)?|[A-Za-z0-9_-]{3}=?)?$",
    "base32": "^[A-Z2-7]*=*$",
    "base16": "^(?:[0-9A-Fa-f]{2})*$",
}


class UnenforceableError(Exception):
    """Reports a schema rule that llguidance would silently skip. The message names the rule."""


def normalize(root: Json) -> None:
    """Rewrite a schema and its subschemas, in place, with the keywords that llguidance knows.

    An unknown `format` is dropped, and so is not enforced. Raises UnenforceableError for a rule that cannot
    be translated, and may then leave the schema partly rewritten.
    """
    schemas = _subschemas(root)
    for schema in schemas:  # References are updated first, before their targets move.
        if isinstance(pointer := schema.get("$ref"), str):
            schema["$ref"] = _moved_pointer(pointer, root)
    for schema in schemas:
        _drop_annotations(schema)
        _translate(schema)
    for schema in filter(is_nullable, schemas):
        rules = {key: schema.pop(key) for key in list(schema) if key not in _LOCATORS}
        rules = {key: value for key, value in rules.items() if key not in NULLABLE_KEYWORDS}
        schema["anyOf"] = [rules, {"type": "null"}]


def _subschemas(root: Json) -> list[Json]:
    """Return `root` and the schemas under its properties, items, definitions, combinators and `$ref`s.

    The search is recursive. It skips other keywords, such as `not` and `if`, and data such as `enum` values.
    """
    found: dict[int, Json] = {}
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += [item for item in node if isinstance(item, dict)]
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            pending += [
                list(node[key].values()) for key in _MAPS_OF_SCHEMAS if isinstance(node.get(key), dict)
            ]
            pending += [node[key] for key in _SCHEMAS_OR_LISTS if key in node]
            if isinstance(pointer := node.get("$ref"), str):  # It may lead to OpenAPI's `components`.
                pending.append(resolved(pointer, root))
    return list(found.values())


def _moved_pointer(pointer: str, root: Json) -> str:
    """Rewrite a `$ref` pointer so that it still finds its target after the schema `root` is normalized.

    `normalize` moves the rules of each nullable schema into an `anyOf`, which adds `anyOf/0` to their path.
    """
    first, *steps = pointer.split("/")
    if first != "#":
        return pointer
    moved = [first]
    node: Any = root
    for step in steps:
        if is_nullable(node) and unquote(step) not in _LOCATORS:
            moved += ["anyOf", "0"]
        moved.append(step)
        node = resolved(f"#/{step}", node)
    return "/".join(moved)


def _drop_annotations(schema: Json) -> None:
    """Remove, in place, some keywords that constrain nothing but that llguidance would refuse.

    They are an unknown `format`, a `propertyNames` that allows any name, and `uniqueItems: false`.
    """
    if isinstance(schema.get("format"), str) and schema["format"] not in FORMATS:
        del schema["format"]
    if schema.get("propertyNames") in ({"type": "string"}, {}):
        del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]


def _translate(schema: Json) -> None:
    """Rewrite one schema's keywords from older JSON Schema drafts into those of draft 2020-12, in place.

    Also turns a known `contentEncoding` into a `pattern`, if there is none. Subschemas are not translated.
    Raises UnenforceableError for a keyword that cannot be translated.
    """
    if keyword := next((key for key in _UNENFORCEABLE if key in schema), None):
        raise UnenforceableError(f"`{keyword}` is not implemented")
    schema.pop("$schema", None)
    for key in ("$id", "id"):  # Before draft 2019-09, these also named a place within the document.
        if isinstance(name := schema.get(key), str) and name.startswith("#"):
            del schema[key]
            if name[1:2].isalpha():
                schema.setdefault("$anchor", name[1:])
    if "divisibleBy" in schema:
        _add_rule(schema, "multipleOf", schema.pop("divisibleBy"))
    if (pattern := _ENCODINGS.get(str(schema.get("contentEncoding")).lower())) and "pattern" not in schema:
        schema["pattern"] = pattern
    properties = schema.get("properties")
    for name, rules in properties.items() if isinstance(properties, dict) else ():
        # In draft 3, `required` is a flag on the property itself.
        is_required = isinstance(rules, dict) and rules.get("required") is True and rules.pop("required")
        if is_required and isinstance(required := schema.setdefault("required", []), list):
            required.append(name)


def _add_rule(schema: Json, keyword: str, value: object) -> None:
    if schema.setdefault(keyword, value) != value:
        raise UnenforceableError(f"it gives `{keyword}` twice, under two names")
