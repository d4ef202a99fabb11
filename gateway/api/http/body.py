"""Defines `Body`, the pydantic base class of every JSON request body and of the objects inside one.

`Body` adds the size limits of `gateway.requests.limits` to each field's pydantic schema, from which they also
reach the OpenAPI document. The functions at the end are annotations for fields that accept several forms.
"""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from daybreak_core.errors import RequestError
from gateway.requests.json_limits import JsonReader
from gateway.requests.limits import (
    MAX_MESSAGES,
    MAX_TEXT_LENGTH,
    ObjectCounter,
    invalid_field,
    over_limit,
    size_limit,
)

# Maps the name of each option that other servers honour, and Daybreak does not, to its neutral values. A
# neutral value would change nothing on those servers, so it is accepted. Any other value is an error.
UnsupportedOptions = dict[str, tuple[object, ...]]

MAX_KEYS = size_limit("", dict)
# `text_or_list` picks a branch by an item's Python type, and pydantic names that branch in an error's path:
# ("content", 0, "<class 'dict'>", "text"). These steps are dropped, to give `content[0].text`.
_TYPE_TAGS = (repr(str), repr(dict))
_REWRITTEN_TYPES = frozenset((type(None), float))  # See `_normalized`.
_ABSENT: tuple[object, ...] = (None, [])
_EMPTY: tuple[object, ...] = (None, "", [], {})  # Not 0 or false, which a tool may return.
# The keys under which other APIs and data sets keep the text of a message, a part or a tool's result.
MISTAKEN_TEXT_FIELDS = frozenset((
    "text", "content", "contents", "parts", "value", "message", "body", "prompt", "input", "question",
    "query", "output", "result", "response", "answer", "completion",
))  # fmt: skip
_SIZED_KINDS: dict[str, type[Sized]] = {"str": str, "list": list, "dict": dict}
# The keys under which a pydantic core schema holds other schemas.
_INNER_SCHEMAS = ("schema", "items_schema", "values_schema", "json_schema_input_schema")
_MAX_TAG_LENGTH = 256
_BOUNDED = "daybreak_bounded"


def _bound_fields(fields_schema: Any) -> None:
    """Add a size limit to each string, list and map in the core schema of a model's fields, in place.

    Validation of a list or map also stops at its first invalid item. An explicit `Field(max_length=)`
    overrides the limit in `gateway.requests.limits`.
    """
    for name, field in fields_schema["fields"].items():
        field["schema"] = _with_cheap_default(_bounded(field["schema"], field.get("validation_alias", name)))


def _with_cheap_default(schema: Any) -> Any:
    """Return a field's core schema with any mutable default replaced by a function that gives it.

    Pydantic would deep-copy the default for each request. Here a list or map gets a shallow copy, and a
    `Body`, which is frozen, is shared.
    """
    default = schema.get("default")
    if not isinstance(default, list | dict | BaseModel):
        return schema
    factory = (lambda: default) if isinstance(default, BaseModel) else default.copy
    return {key: value for key, value in schema.items() if key != "default"} | {"default_factory": factory}


def _bounded(schema: Any, field: str) -> Any:
    """Return a copy of a pydantic core schema that limits the size of every string, list and map in it.

    The limits are looked up by the field name `field`. Nested models are left unchanged, since each model
    adds its own limits.
    """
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

    # Pydantic's own `max_length` rejects a lone surrogate, and validates a list's items before its length.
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
    """Return `value`, or raise ValueError if it has a union discriminator `name` that is not a short string.

    Pydantic copies an unknown discriminator into its error message, which could otherwise be huge.
    """
    tag = value.get(name, "") if isinstance(value, dict) else ""
    if not isinstance(tag, str) or len(tag) > _MAX_TAG_LENGTH:
        raise ValueError(f"Its `{name}` should be the name of a type")
    return value


class Body(BaseModel):
    """Parses and validates one JSON object of a request.

    Each string, list and map field has a size limit, by default from `gateway.requests.limits`. A null field
    takes its default, and unknown fields are ignored. A field in `unsupported` is rejected unless it is null
    or has one of the values listed there. Subclasses configure this with the class variables.
    """

    model_config = ConfigDict(strict=True, frozen=True)
    unsupported: ClassVar[UnsupportedOptions] = {}
    # The advice in the error for an unsupported option, by name. The default advice is to leave it out.
    remedies: ClassVar[dict[str, str]] = {}
    # Maps other APIs' names for a field to its path in this object, such as `function.parameters`. A value
    # under such a name is rejected, unless it only repeats the field's value.
    other_names: ClassVar[dict[str, str]] = {}
    # The field that holds the object's text, followed by the fields that make it optional. See `lacks_text`.
    text_fields: ClassVar[tuple[str, ...]] = ()
    # Whether the object is valid with none of `text_fields`.
    text_is_optional: ClassVar[bool] = False

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Return the model's pydantic schema, extended with size limits and a check of the raw object.

        The check is the function from `_prevalidator`, and runs before the fields are validated.
        """
        schema = handler(source)
        model: Any = handler.resolve_ref_schema(schema)
        if model["type"] == "model" and model["schema"]["type"] == "model-fields":  # Not wrapped yet.
            _bound_fields(model["schema"])
            model["schema"] = core_schema.with_info_before_validator_function(
                cls._prevalidator(), model["schema"]
            )
        return schema

    @classmethod
    def unsupported_options(cls) -> UnsupportedOptions:
        """Return the option names that this class rejects, each mapped to the values that are still accepted.

        The accepted values are those that would have no effect, such as 1 for `best_of`.
        """
        return cls.unsupported

    @classmethod
    def lacks_text(cls, values: dict[str, Any]) -> bool:
        """Return whether the raw JSON object `values` must be rejected because its text is missing.

        Called only when the main text field, `cls.text_fields[0]`, is empty or absent. Returns True if the
        client put the text under a wrong key, such as "text" in place of "content". Also returns True if the
        field is absent, unless the text is optional or another of `text_fields` is set. An explicit null or
        "" counts as a valid empty text.
        """
        if _mistaken_text_field(values):
            return True
        if cls.text_is_optional or cls.text_fields[0] in values:
            return False
        return all(values.get(name) in _ABSENT for name in cls.text_fields)

    @classmethod
    def _prevalidator(cls) -> Callable[[Any, core_schema.ValidationInfo], Any]:
        """Return the function that checks a raw JSON object before pydantic validates its fields.

        The function counts the object towards MAX_OBJECTS, and rejects too many keys, unsupported options and
        missing text. It returns the object without its null fields, and with whole floats turned into ints.
        It runs for every message and content part of a chat, so its usual path avoids Python loops over the
        keys.
        """
        unsupported = cls.unsupported_options()
        suspect_keys = frozenset((*unsupported, *cls.other_names))
        text_field = cls.text_fields[0] if cls.text_fields else None

        def prevalidate(values: Any, info: core_schema.ValidationInfo) -> Any:
            if objects := info.context:  # `parse` passes an ObjectCounter as the context.
                objects.add()
            if type(values) is not dict:
                raise ValueError("Input should be an object")
            if len(values) > MAX_KEYS:
                raise ValueError(over_limit(dict, MAX_KEYS))
            if not suspect_keys.isdisjoint(values):
                cls._reject_unsupported(values, unsupported)
            if text_field and not values.get(text_field) and cls.lacks_text(values):
                other = _mistaken_text_field(values)
                fault = f"The text is under `{other}`" if other else "It is missing"
                raise PydanticCustomError(
                    "missing_key", "{fault}. Give it as `{key}`", {"fault": fault, "key": text_field}
                )
            return values if _REWRITTEN_TYPES.isdisjoint(map(type, values.values())) else _normalized(values)

        return prevalidate

    @classmethod
    def _reject_unsupported(cls, values: dict[str, Any], unsupported: UnsupportedOptions) -> None:
        for name, value in values.items():
            if name in unsupported and value is not None and value not in unsupported[name]:
                raise unsupported_error(name, cls.remedies.get(name, "Leave it out."))
            if name in cls.other_names and value and not _repeats(value, values, cls.other_names[name]):
                raise unsupported_error(name, f"Give `{cls.other_names[name]}`.")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse and validate a request's JSON body. Raises RequestError for the first invalid field."""
        try:
            values = JsonReader().parse(data)
        except ValueError as error:
            raise RequestError(
                f"The body is not valid JSON ({error}). Send one JSON object, in UTF-8."
            ) from None
        try:
            return cls.model_validate(values, context=ObjectCounter(-1))  # The body itself does not count.
        except ValidationError as error:
            param, reason = _first_error(error)
        raise invalid_field(param, reason)


def _first_error(error: ValidationError) -> tuple[str, str]:
    """Return the path of the first invalid field, and the reason why it is invalid.

    This is a separate function because the error's details hold a validator's exception, which refers to the
    frame of `Body.parse`. As a variable of that frame, the details would form a reference cycle and keep the
    whole body in memory until the next garbage collection.
    """
    first = error.errors(include_input=False, include_url=False)[0]
    path = (*first["loc"], first["ctx"]["key"]) if first["type"] == "missing_key" else first["loc"]
    steps = (step for step in path if step not in _TYPE_TAGS)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)
    return param.removeprefix("."), first["msg"].removeprefix("Value error, ")[:400]


def _normalized(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `values` without its null fields, and with whole floats such as 2.0 turned into ints.

    Nested values, and floats of magnitude 2**53 or more, are left as they are. JSON Schema counts 2.0 as an
    integer, but pydantic's strict mode does not.
    """
    return {
        name: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
        for name, value in values.items()
        if value is not None
    }


def _mistaken_text_field(values: dict[str, Any]) -> str | None:
    """Return the key under which the client seems to have misplaced a message's text, or None.

    This is the first key of `values` that has a non-empty value and that other APIs use for text, such as
    "parts" or "value". A "parts" list whose items are all empty does not count.
    """
    for name, value in values.items():
        if name in MISTAKEN_TEXT_FIELDS and value not in _EMPTY:
            are_parts = name == "parts" and isinstance(value, list)
            if not (are_parts and all(map(_is_empty_part, value))):
                return name
    return None


def _is_empty_part(part: object) -> bool:
    """Return whether a content part is empty apart from its type, like {"type": "step-start"} (AI SDK)."""
    if isinstance(part, dict):
        return all(value in _EMPTY for key, value in part.items() if key != "type")
    return part in _EMPTY


def _repeats(value: object, values: dict[str, Any], path: str) -> bool:
    """Return whether `value` is a duplicate of the field at the dotted `path` in the object `values`.

    A client may send one option under two names, which is accepted if the two agree, or if the field is a
    list of just `value`. If one is a dict and the other is JSON text, they are not compared, since the text
    could be costly to parse. `value` then counts as a duplicate, unless the field is empty and `value` is
    not.
    """
    original: object = values
    for name in path.split("."):
        original = original.get(name) if isinstance(original, dict) else None
    if {type(value), type(original)} == {dict, str}:
        return original not in ("", "{}", {}) or value == "{}"
    return original in (value, [value])


def unsupported_error(name: str, remedy: str) -> RequestError:
    """Return the error for the unsupported option `name`. `remedy` tells the client what to do instead."""
    return RequestError(
        f"Daybreak does not implement `{name}` here. {remedy}", param=name, code="unsupported_parameter"
    )


def text_or_list(part: Any) -> GetPydanticSchema:
    """Return a pydantic annotation for message content: a string, or a list of strings and `part` objects.

    A bare string is parsed as a list with one item.
    """

    def as_list(value: object, info: core_schema.ValidationInfo) -> object:
        if isinstance(value, list):
            # Only strings are counted here, since each object counts itself. A list longer than MAX_MESSAGES
            # fails its own size check next.
            if (objects := info.context) and len(value) <= MAX_MESSAGES:
                objects.add(list(map(type, value)).count(str))
            return value
        if not isinstance(value, str):
            raise ValueError("Input should be a string or a list of parts")
        if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(over_limit(str, MAX_TEXT_LENGTH))
        return [value]

    def build(_: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        # Unlike a plain union, this one reports only the error of the branch that the item's type selects.
        item = core_schema.tagged_union_schema(
            {str: core_schema.str_schema(max_length=MAX_TEXT_LENGTH), dict: handler.generate_schema(part)},
            discriminator=type,
            custom_error_type="part_type",
            custom_error_message="Input should be a string or an object",
        )
        return core_schema.with_info_before_validator_function(
            as_list,
            core_schema.list_schema(item),
            json_schema_input_schema=handler.generate_schema(str | list[str | part]),
        )

    return GetPydanticSchema(build)


def text_or_object(kind: Any, key: str, text: Any = str) -> BeforeValidator:
    """Return a pydantic annotation for a field of the class `kind` that also accepts a string shorthand.

    A string is parsed as the object `{key: string}`. `text` is the type that the OpenAPI document shows for
    the string.
    """
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value, json_schema_input_type=text | kind
    )


def documented_as(kind: Any) -> BeforeValidator:
    """Return an annotation that shows a field as `kind` in the OpenAPI document, without validating it.

    Use it for a value that is checked later, by code that all APIs share.
    """
    return BeforeValidator(lambda value: value, json_schema_input_type=kind)


def validated_as(kind: Any) -> GetPydanticSchema:
    """Return a pydantic annotation that checks a value against the type `kind` without converting it.

    The field keeps the client's raw JSON value, so the order of its keys is preserved.
    """

    def keep(value: object, validate: core_schema.ValidatorFunctionWrapHandler) -> object:
        validate(value)
        return value

    return GetPydanticSchema(
        lambda _, handler: core_schema.no_info_wrap_validator_function(keep, handler.generate_schema(kind))
    )
