"""Builds the OpenAPI document from the routes, the request bodies and the reply types.

The routes parse their own bodies and encode their own replies, so FastAPI knows only their paths, parameters
and docstrings. `OPERATIONS` supplies the rest.
"""

from dataclasses import dataclass
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.constants import REF_PREFIX, REF_TEMPLATE
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import TypedDict

from daybreak_core.chat.messages import Json
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.anthropic.schemas import AnthropicErrorReply, AnthropicMessage, TokenCount
from gateway.api.http.body import MAX_KEYS, Body
from gateway.api.openai.completions.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.api.openai.completions.schemas import ChatCompletion, Completion, DetokenizeReply, TokenizeReply
from gateway.api.openai.responses.bodies import ResponseBody
from gateway.api.openai.responses.schemas import ResponseObject
from gateway.api.openai.schemas import ErrorReply, ModelCard, ModelList
from gateway.requests.request import MAX_TIMEOUT_SECONDS, RANGES

EVENTS, TEXT = "text/event-stream", "text/plain"
# The range of each numeric field, including the names that one API or another has for a request's fields.
FIELD_RANGES = {
    **RANGES,
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), RANGES["max_tokens"]),
    **dict.fromkeys(("thinking_token_budget", "budget_tokens"), RANGES["max_reasoning_tokens"]),
    "top_logprobs": RANGES["logprobs"],
    "timeout": (0.001, MAX_TIMEOUT_SECONDS),
}
ERRORS = {
    400: "The request is not valid.",
    401: "The key is missing or wrong.",
    403: "The route needs an admin key.",
    404: "There is no such model or stream.",
    408: "The request's `timeout` has passed.",
    413: "The body is too large.",
    429: "The queue is full, or a quota is spent. See Retry-After.",
    500: "A worker failed.",
    503: "The server cannot serve the request at the moment.",
}
# The error statuses of a route that needs a key, of one that also reads a body, and of one that generates.
KEYED = (401, 429)
READING = (400, 401, 404, 413, 429)
GENERATING = (400, 401, 404, 408, 413, 429, 500, 503)


class Health(TypedDict):
    """Holds the JSON response of /health or /ready."""

    status: Literal["alive", "ready"]


@dataclass(frozen=True)
class Operation:
    """Describes one public route: its request body, its JSON reply and its error statuses."""

    body: type[Body] | None
    reply: type | None
    errors: tuple[int, ...]
    # The media type of the route's reply that is not JSON, such as its stream.
    media_type: str | None = None


OPERATIONS = {
    "/v1/chat/completions": Operation(ChatBody, ChatCompletion, GENERATING, EVENTS),
    "/v1/completions": Operation(CompletionBody, Completion, GENERATING, EVENTS),
    "/v1/responses": Operation(ResponseBody, ResponseObject, GENERATING, EVENTS),
    "/v1/messages": Operation(MessageBody, AnthropicMessage, GENERATING, EVENTS),
    "/v1/messages/count_tokens": Operation(MessageBody, TokenCount, READING),
    "/v1/streams/{name}": Operation(None, None, GENERATING, EVENTS),
    "/v1/models": Operation(None, ModelList, KEYED),
    "/v1/models/{name}": Operation(None, ModelCard, (*KEYED, 404)),
    "/tokenize": Operation(TokenizeBody, TokenizeReply, READING),
    "/detokenize": Operation(DetokenizeBody, DetokenizeReply, READING),
    "/health": Operation(None, Health, ()),
    "/ready": Operation(None, Health, (503,)),
    "/metrics": Operation(None, None, (401, 403), TEXT),
}


class _BodySchemaGenerator(GenerateJsonSchema):
    """Generates JSON schemas that also show a `Body`'s ranges, nullable fields and unsupported options."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, kind = super().model_schema(schema), schema["cls"]
        if not issubclass(kind, Body):
            return result
        properties = result["properties"]
        for name, described in properties.items():
            notes = {key: described.pop(key) for key in ("default", "description") if key in described}
            choices = described.pop("anyOf", None) or [described]
            for choice in choices:
                if name in FIELD_RANGES and choice.get("type") in ("integer", "number"):
                    choice["minimum"], choice["maximum"] = FIELD_RANGES[name]
                if name in ("messages", "input") and choice.get("type") == "array":
                    choice["minItems"] = 1
            if name not in result.get("required", ()) and {"type": "null"} not in choices:
                choices.append({"type": "null"})
            properties[name] = {**({"anyOf": choices} if choices[1:] else choices[0]), **notes}
        result["maxProperties"] = MAX_KEYS
        for name, neutral in kind.unsupported_options().items():
            properties[name] = {"enum": [*neutral, None], "description": "Not implemented."}
        for name, field in kind.other_names.items():
            properties[name] = {"description": f"Refused, unless it repeats `{field}`."}
        return result

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        factory: Any = schema.get("default_factory")
        return factory() if factory else super().get_default_value(schema)

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def document(app: FastAPI) -> Json:
    """Return the OpenAPI document of the app's public routes.

    The /admin routes, the console and /openapi.json itself are left out. /metrics is included.
    """
    kinds: list[Any] = [ErrorReply, AnthropicErrorReply]
    kinds += [kind for each in OPERATIONS.values() for kind in (each.body, each.reply) if kind]
    _, schemas = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template=REF_TEMPLATE,
        schema_generator=_BodySchemaGenerator,
    )
    routes = app.openapi()
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    paths = {
        path: {method: _describe_operation(path, from_fastapi) for method, from_fastapi in methods.items()}
        for path, methods in routes["paths"].items()
        if path != "/" and not path.startswith(("/admin/", "/console/", "/openapi"))
    }
    return {**routes, "paths": paths, "components": {"schemas": schemas["$defs"], "securitySchemes": keys}}


def _describe_operation(path: str, from_fastapi: Json) -> Json:
    """Add the request body, responses and security schemes to FastAPI's description of a route."""
    operation = OPERATIONS[path]
    error = AnthropicErrorReply if path.startswith("/v1/messages") else ErrorReply
    content = _json_content(operation.reply) if operation.reply else {}
    if operation.media_type:
        content[operation.media_type] = {}
    responses = {"200": {"description": "The reply.", "content": content}}
    responses |= {
        str(code): {"description": ERRORS[code], "content": _json_content(error)} for code in operation.errors
    }
    described = {**from_fastapi, "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": _json_content(operation.body)}
    if 401 in operation.errors:
        described["security"] = [{"bearer": []}, {"header": []}]
    return described


def _json_content(kind: type) -> Json:
    return {"application/json": {"schema": {"$ref": REF_PREFIX + kind.__name__}}}
