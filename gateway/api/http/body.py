"""The base class of every JSON body and of the objects in it, and how a body is parsed."""

from collections.abc import Callable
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
from gateway.api.http.body_limits import bound_fields
from gateway.requests.json_limits import JsonReader
from gateway.requests.limits import (
    MAX_MESSAGES,
    MAX_TEXT_LENGTH,
    ObjectCounter,
    invalid_field,
    over_limit,
    size_limit,
)

# Options that other servers honour and Daybreak does not, with the values that ask for nothing.
Unbuilt = dict[str, tuple[object, ...]]

MAX_KEYS = size_limit("", dict)
# `text_or_list` picks a branch by an item's Python type, and pydantic names that branch in an error's path:
# ("content", 0, "<class 'dict'>", "text"). These steps are dropped, to give `content[0].text`.
_TYPE_TAGS = (repr(str), repr(dict))
_REWRITTEN_TYPES = frozenset((type(None), float))  # See `_normalized`.
_ABSENT: tuple[object, ...] = (None, [])
_EMPTY: tuple[object, ...] = (None, "", [], {})  # Not 0 or false, which a tool may return.
# Where other APIs and data sets keep the text of a message, a part or a tool's result.
MISTAKEN_TEXT_FIELDS = frozenset((
    "text", "content", "contents", "parts", "value", "message", "body", "prompt", "input", "question",
    "query", "output", "result", "response", "answer", "completion",
))  # fmt: skip


class Body(BaseModel):
    """A JSON object whose fields are bounded by `gateway.requests.limits`.

    Null counts as absent, unknown fields are ignored, and `unbuilt` ones are refused.
    """

    model_config = ConfigDict(strict=True)
    unbuilt: ClassVar[Unbuilt] = {}
    # What to do in place of one of those, where leaving it out is not enough.
    remedies: ClassVar[dict[str, str]] = {}
    # Other APIs' names for this object's fields, or for inner ones such as `function.parameters`. One is
    # refused unless it only repeats the field.
    other_names: ClassVar[dict[str, str]] = {}
    # The field with the object's text, and those that can stand in for it. See `lacks_text`.
    text_fields: ClassVar[tuple[str, ...]] = ()
    # Whether the object is valid with none of those fields.
    text_is_optional: ClassVar[bool] = False

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        model: Any = handler.resolve_ref_schema(schema)
        if model["type"] == "model" and model["schema"]["type"] == "model-fields":  # It is not screened yet.
            bound_fields(model["schema"])
            model["schema"] = core_schema.with_info_before_validator_function(
                cls._screener(), model["schema"]
            )
        return schema

    @classmethod
    def refused_options(cls) -> Unbuilt:
        """Return the options that this object refuses, each with the values that ask for nothing."""
        return cls.unbuilt

    @classmethod
    def lacks_text(cls, values: dict[str, Any]) -> bool:
        """Return whether an object whose text field is empty or absent is a mistake.

        It is if the text has come under another name. Otherwise an explicit null or "" is an empty text.
        """
        if _mistaken_text_field(values):
            return True
        if cls.text_is_optional or cls.text_fields[0] in values:
            return False
        return all(values.get(name) in _ABSENT for name in cls.text_fields)

    @classmethod
    def _screener(cls) -> Callable[[Any, core_schema.ValidationInfo], Any]:
        """Return the function that checks an object, and drops its nulls, before its fields are validated.

        It runs for each message and part of a long chat, so its loops over the keys are left to C.
        """
        refused = cls.refused_options()
        refusable = frozenset((*refused, *cls.other_names))
        text_field = cls.text_fields[0] if cls.text_fields else None

        def screen(values: Any, info: core_schema.ValidationInfo) -> Any:
            if objects := info.context:  # `parse` gives an ObjectCounter.
                objects.add()
            if type(values) is not dict:
                raise ValueError("Input should be an object")
            if len(values) > MAX_KEYS:
                raise ValueError(over_limit(dict, MAX_KEYS))
            if not refusable.isdisjoint(values):
                cls._refuse_unsupported(values, refused)
            if text_field and not values.get(text_field) and cls.lacks_text(values):
                other = _mistaken_text_field(values)
                fault = f"The text is under `{other}`" if other else "It is missing"
                raise PydanticCustomError(
                    "missing_key", "{fault}. Give it as `{key}`", {"fault": fault, "key": text_field}
                )
            return values if _REWRITTEN_TYPES.isdisjoint(map(type, values.values())) else _normalized(values)

        return screen

    @classmethod
    def _refuse_unsupported(cls, values: dict[str, Any], refused: Unbuilt) -> None:
        for name, value in values.items():
            if name in refused and value is not None and value not in refused[name]:
                raise unsupported(name, cls.remedies.get(name, "Leave it out."))
            if name in cls.other_names and value and not _repeats(value, values, cls.other_names[name]):
                raise unsupported(name, f"Give `{cls.other_names[name]}`.")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read a request's body. Raises RequestError at the first field that is wrong."""
        try:
            values = JsonReader().parse(data)
        except ValueError as error:
            raise RequestError(
                f"The body is not valid JSON ({error}). Send one JSON object, in UTF-8."
            ) from None
        try:
            return cls.model_validate(values, context=ObjectCounter(-1))  # The body itself does not count.
        except ValidationError as error:
            param, reason = _first_fault(error)
        raise invalid_field(param, reason)


def _first_fault(error: ValidationError) -> tuple[str, str]:
    """Return the path of the first field that is wrong, and the reason.

    The details hold a validator's exception, which refers to the frame of `Body.parse`. As a variable of that
    frame they would form a cycle, and keep the whole body until a collection.
    """
    first = error.errors(include_input=False, include_url=False)[0]
    path = (*first["loc"], first["ctx"]["key"]) if first["type"] == "missing_key" else first["loc"]
    steps = (step for step in path if step not in _TYPE_TAGS)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)
    return param.removeprefix("."), first["msg"].removeprefix("Value error, ")[:400]


def _normalized(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with no nulls, and with 2 for 2.0, which is an integer to JSON Schema."""
    return {
        name: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
        for name, value in values.items()
        if value is not None
    }


def _mistaken_text_field(values: dict[str, Any]) -> str | None:
    """Return the key under which another API would keep this object's text, if it holds anything."""
    for name, value in values.items():
        if name in MISTAKEN_TEXT_FIELDS and value not in _EMPTY:
            are_parts = name == "parts" and isinstance(value, list)
            if not (are_parts and all(map(_is_empty_part, value))):
                return name
    return None


def _is_empty_part(part: object) -> bool:
    """Return whether a part holds nothing but a type, as the AI SDK's {"type": "step-start"} does."""
    if isinstance(part, dict):
        return all(value in _EMPTY for key, value in part.items() if key != "type")
    return part in _EMPTY


def _repeats(value: object, values: dict[str, Any], path: str) -> bool:
    """Return whether `value` says what the field at `path` does.

    An object and JSON as text are not compared, since that text could be costly to parse. The field then
    wins, unless it is empty.
    """
    original: object = values
    for name in path.split("."):
        original = original.get(name) if isinstance(original, dict) else None
    if {type(value), type(original)} == {dict, str}:
        return original not in ("", "{}", {}) or value == "{}"
    return original in (value, [value])


def unsupported(name: str, remedy: str) -> RequestError:
    return RequestError(
        f"Daybreak does not implement `{name}` here. {remedy}", param=name, code="unsupported_parameter"
    )


def text_or_list(part: Any) -> GetPydanticSchema:
    """For a list whose items are strings or `part`s, where a lone string stands for a list of itself."""

    def as_list(value: object, info: core_schema.ValidationInfo) -> object:
        if isinstance(value, list):
            # Objects count themselves. A longer list is over its own limit, which is checked next.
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
    """For a `kind` of object, where a string stands for the one that has it as its `key`."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value, json_schema_input_type=text | kind
    )


def documented_as(kind: Any) -> BeforeValidator:
    """For a value that the core checks: what the OpenAPI document says of it."""
    return BeforeValidator(lambda value: value, json_schema_input_type=kind)


def validated_as(kind: Any) -> GetPydanticSchema:
    """For a value that must be a valid `kind`, but is kept as it came, with its keys in their order."""

    def keep(value: object, validate: core_schema.ValidatorFunctionWrapHandler) -> object:
        validate(value)
        return value

    return GetPydanticSchema(
        lambda _, handler: core_schema.no_info_wrap_validator_function(keep, handler.generate_schema(kind))
    )
