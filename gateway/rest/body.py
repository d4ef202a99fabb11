"""How every JSON body is read."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from gateway.rest.nesting import check_nesting
from mesh.errors import RequestError

# Options that other servers honour and Daybreak does not, with the values that ask for nothing.
Unbuilt = dict[str, tuple[object, ...]]


class Body(BaseModel):
    """Null counts as absent, unknown fields are ignored, and `unbuilt` ones are refused."""

    model_config = ConfigDict(strict=True)
    unbuilt: ClassVar[Unbuilt] = {}
    # What to do in place of one of those, where leaving it out is not enough.
    remedies: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if name in cls.unbuilt and value not in cls.unbuilt[name]:
                raise unsupported(name, cls.remedies.get(name, "Leave it out."))
        # Pydantic would trip over half a surrogate pair in an unknown name.
        return {name: _whole(value) for name, value in given.items() if name.isascii()}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_nesting(data)
        try:
            values = json.loads(data)  # Unlike pydantic's parser, this one takes half a surrogate pair.
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON ({error}). Send one JSON object.") from error
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in first["loc"])
            param = "".join(steps).removeprefix(".")
            subject = f"`{param}`" if param else "The body"
            reason = first["msg"].removeprefix("Value error, ")[:400]
            raise RequestError(f"{subject} is not valid. {reason}.", param=param or None) from error


def _whole(value: object) -> object:
    """To JSON Schema, 2.0 is an integer, and data frames write them so."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def unsupported(name: str, remedy: str) -> RequestError:
    return RequestError(
        f"Daybreak does not implement `{name}` here. {remedy}", param=name, code="unsupported_parameter"
    )


def text_or_list(part: Any, key: str, **others: str) -> BeforeValidator:
    """For a list of `part`, where a string stands for the part that has it as its `key`."""

    def expand(value: object) -> object:
        parts = [value] if isinstance(value, str) else value
        if not isinstance(parts, list):
            raise ValueError("Input should be a string or a list of parts")
        return [{key: each, **others} if isinstance(each, str) else each for each in parts]

    return BeforeValidator(expand, json_schema_input_type=str | list[str | part])


def text_or_object(kind: Any, key: str, text: Any = str) -> BeforeValidator:
    """For a `kind` of object, where a string stands for the one that has it as its `key`."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value, json_schema_input_type=text | kind
    )


def documented_as(kind: Any) -> BeforeValidator:
    """For a value that the core checks: what the OpenAPI document says of it."""
    return BeforeValidator(lambda value: value, json_schema_input_type=kind)
