"""The base class of every JSON body and of the objects in it, and how a body is parsed."""

from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from gateway.json_limits import JsonReader
from gateway.limits import MAX_TEXT_LENGTH, invalid_field, over_limit, size_limit
from gateway.rest.body_limits import bound_fields
from mesh.errors import RequestError

# Options that other servers honour and Daybreak does not, with the values that ask for nothing.
Unbuilt = dict[str, tuple[object, ...]]

MAX_KEYS = size_limit("", dict)
MISTAKEN_TEXT_FIELDS = ("text", "content", "contents", "parts", "value", "message", "prompt", "output")


class Body(BaseModel):
    """A JSON object whose fields are bounded by `gateway.limits`.

    Null counts as absent, unknown fields are ignored, and `unbuilt` ones are refused.
    """

    model_config = ConfigDict(strict=True)
    unbuilt: ClassVar[Unbuilt] = {}
    # What to do in place of one of those, where leaving it out is not enough.
    remedies: ClassVar[dict[str, str]] = {}
    # Other APIs' names for this object's fields. One is refused unless it only repeats the field.
    other_names: ClassVar[dict[str, str]] = {}
    # The field with the object's text, and those that can stand in for it. See `lacks_text`.
    text_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        bound_fields(handler.resolve_ref_schema(schema))
        return schema

    @classmethod
    def lacks_text(cls, values: dict[str, Any]) -> bool:
        """Return whether the object's text is missing, in which case the model would read nothing.

        An explicit null is an empty text, unless the real text has come under another name.
        """
        for name in cls.text_fields:
            if values.get(name) not in (None, []):
                return False
        return cls.text_fields[0] not in values or any(map(values.get, MISTAKEN_TEXT_FIELDS))

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: Any) -> Any:
        if type(values) is not dict:
            raise ValueError("Input should be an object")
        if len(values) > MAX_KEYS:
            raise ValueError(over_limit(dict, MAX_KEYS))
        given, unbuilt, other_names = {}, cls.unbuilt, cls.other_names
        for name, value in values.items():
            # Pydantic would trip over half a surrogate pair in an unknown name.
            if value is None or not name.isascii():
                continue
            if name in unbuilt and value not in unbuilt[name]:
                raise unsupported(name, cls.remedies.get(name, "Leave it out."))
            if name in other_names and value and not _repeats(value, values.get(other_names[name])):
                raise unsupported(name, f"Give `{other_names[name]}`.")
            # To JSON Schema, 2.0 is an integer, and data frames write them so.
            is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
            given[name] = int(value) if is_whole else value
        if cls.text_fields and cls.lacks_text(values):
            context = {"key": cls.text_fields[0]}
            raise PydanticCustomError("missing_key", "It is missing. Give it under that name", context)
        return given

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
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
        path = (*first["loc"], first["ctx"]["key"]) if first["type"] == "missing_key" else first["loc"]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)
        raise invalid_field(param.removeprefix("."), first["msg"].removeprefix("Value error, ")[:400])


def _repeats(value: object, original: object) -> bool:
    """Return whether `value` says what `original` does, perhaps as an object where that is JSON text."""
    return value == original or (isinstance(value, dict) and isinstance(original, str))


def unsupported(name: str, remedy: str) -> RequestError:
    return RequestError(
        f"Daybreak does not implement `{name}` here. {remedy}", param=name, code="unsupported_parameter"
    )


def text_or_list(part: Any) -> GetPydanticSchema:
    """For a list whose items are strings or `part`s, where a lone string stands for a list of itself."""

    def checked(text: str) -> str:
        if len(text) > MAX_TEXT_LENGTH:
            raise ValueError(over_limit(str, MAX_TEXT_LENGTH))
        return text

    # Unlike pydantic's unions, these keep the error of a wrong part, with no branch's name in its path.
    def read_item(value: object, validate: core_schema.ValidatorFunctionWrapHandler) -> object:
        return checked(value) if isinstance(value, str) else validate(value)

    def read_list(value: object, validate: core_schema.ValidatorFunctionWrapHandler) -> object:
        if not isinstance(value, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [checked(value)] if isinstance(value, str) else validate(value)

    def build(_: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        item = core_schema.no_info_wrap_validator_function(read_item, handler.generate_schema(part))
        return core_schema.no_info_wrap_validator_function(
            read_list,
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
