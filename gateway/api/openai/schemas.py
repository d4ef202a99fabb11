"""Defines the JSON replies that are not specific to one generation API: errors and the model list."""

from typing import Literal

from typing_extensions import TypedDict


class ErrorDetail(TypedDict):
    """Says why a request failed. `param` is the path of the field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    """Reports a failed request in OpenAI's format."""

    error: ErrorDetail


class ModelCard(TypedDict):
    """Describes a served model. `max_model_len` is its context length in tokens."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    """Lists the served models."""

    object: Literal["list"]
    data: list[ModelCard]
