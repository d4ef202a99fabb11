"""Turns exceptions into the error bodies of the OpenAI and Anthropic APIs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response

from daybreak_core.chat.messages import Json
from gateway.api.http.encoding import json_response
from gateway.api.openai.schemas import ErrorReply
from gateway.errors import EXPECTED_ERRORS, OverloadedError, status_of

# The key in a request's ASGI scope under which a generation route leaves `GenerationBody.names`.
FIELD_NAMES_KEY = "daybreak.field_names"
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = {
    **OPENAI_TYPES,
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class Failure:
    """Holds a REST error's status, message and code, and renders it in OpenAI's or Anthropic's format."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Convert an exception to a `Failure`. An unexpected exception becomes a generic 500."""
        if isinstance(error, HTTPException):
            code = "invalid_api_key" if error.status_code == 401 else None
            return cls(error.status_code, error.detail, None, code, error.headers or {})
        if not isinstance(error, EXPECTED_ERRORS):
            return cls(500, "The gateway failed. See its log.")
        headers = {}
        if isinstance(error, OverloadedError):  # OpenAI's and Anthropic's clients prefer milliseconds.
            seconds = error.retry_after
            headers = {
                "retry-after": str(math.ceil(seconds)),
                "retry-after-ms": str(math.ceil(1000 * seconds)),
            }
        return cls(status_of(error).http, str(error), getattr(error, "param", None), error.code, headers)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return a copy of the error in which request fields have the names that the client's API uses.

        `names` maps the gateway's field names to the API's, such as "max_tokens" to "max_output_tokens".
        """
        message = self.message
        for name, own in names.items():
            message = message.replace(f"`{name}`", f"`{own}`")
        return replace(self, message=message, param=names.get(self.param or "", self.param))

    def for_openai(self) -> ErrorReply:
        """Return the error body of OpenAI's API."""
        kind = OPENAI_TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        """Return the error body of Anthropic's API."""
        # Anthropic's API has no error codes, so agents look for these words to decide to shorten a chat.
        cue = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error = {"message": cue + self.message, "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error}

    def response(self, request: HTTPConnection) -> Response:
        """Return this error as an HTTP response: in Anthropic's format for its clients, otherwise OpenAI's.

        An Anthropic client is recognized by a /v1/messages path or an `anthropic-version` header.
        """
        is_anthropic = (
            request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
        )
        body = self.for_anthropic() if is_anthropic else self.for_openai()
        return json_response(body, self.status, self.headers)


def error_response(request: HTTPConnection, error: Exception) -> Response:
    """Convert an exception to an HTTP error response in the format of the API that the client called."""
    return Failure.of(error).renamed(request.scope.get(FIELD_NAMES_KEY, {})).response(request)
