"""Puts the limits of `gateway.requests.limits` into a body's pydantic schema, and so into the OpenAPI
document.
"""

from collections.abc import Sized
from functools import partial
from typing import Any

from pydantic_core import core_schema

from gateway.requests.limits import over_limit, size_limit

_SIZED_KINDS: dict[str, type[Sized]] = {"str": str, "list": list, "dict": dict}
# The keys under which a core schema holds other schemas. A nested model has bounded its own fields.
_INNER_SCHEMAS = ("schema", "items_schema", "values_schema", "json_schema_input_schema")
_MAX_TAG_LENGTH = 256
_BOUNDED = "daybreak_bounded"


def bound_fields(fields_schema: Any) -> None:
    """Limit each string, list and map in the core schema of a model's fields, which is changed in place.

    Lists and maps also stop at their first wrong item. An explicit `Field(max_length=)` wins over the table.
    """
    for name, field in fields_schema["fields"].items():
        field["schema"] = _bounded(field["schema"], field.get("validation_alias", name))


def _bounded(schema: Any, field: str) -> Any:
    if schema["type"] == "model" or _BOUNDED in schema.get("metadata", ()):
        return schema
    schema = schema | {key: _bounded(schema[key], field) for key in _INNER_SCHEMAS if key in schema}
    if schema["type"] == "union":
        schema["choices"] = [_bounded(choice, field) for choice in schema["choices"]]
    if schema["type"] == "tagged-union" and callable(schema["discriminator"]):
        schema["choices"] = {tag: _bounded(choice, field) for tag, choice in schema["choices"].items()}
    elif schema["type"] == "tagged-union":
        check_tag = partial(_check_tag, schema["discriminator"])
        return core_schema.no_info_before_validator_function(check_tag, schema, metadata={_BOUNDED: True})
    if (kind := _SIZED_KINDS.get(schema["type"])) is None:
        return schema
    limit = schema.pop("max_length", None) or size_limit(field, kind)

    # Pydantic's own `max_length` refuses half a surrogate pair, and validates a list's items first.
    def check_size(value: Any) -> Any:
        if isinstance(value, kind) and len(value) > limit:
            raise ValueError(over_limit(kind, limit))
        return value

    return core_schema.no_info_before_validator_function(
        check_size,
        schema if kind is str else schema | {"fail_fast": True},
        json_schema_input_schema=schema | {"max_length": limit},
        metadata={_BOUNDED: True},
    )


def _check_tag(name: str, value: Any) -> Any:
    """Refuse a union's tag that is no short string, since pydantic would copy all of it into its error."""
    tag = value.get(name, "") if isinstance(value, dict) else ""
    if not isinstance(tag, str) or len(tag) > _MAX_TAG_LENGTH:
        raise ValueError(f"Its `{name}` should be the name of a type")
    return value
