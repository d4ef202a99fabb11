"""The OpenAPI document. Routes read their own bodies, so FastAPI knows only their paths and summaries."""

from dataclasses import dataclass

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from daybreak_core.chat.messages import Json
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.http.body import MAX_KEYS, Body
from gateway.api.openai import schemas as shapes
from gateway.api.openai.completions.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from gateway.api.openai.responses.bodies import ResponseBody
from gateway.requests.request import MAX_TIMEOUT_SECONDS, RANGES

EVENTS, TEXT = "text/event-stream", "text/plain"
LIMITS = {
    **RANGES,
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), RANGES["max_tokens"]),
    **dict.fromkeys(("thinking_token_budget", "budget_tokens"), RANGES["max_reasoning_tokens"]),
    "top_logprobs": RANGES["logprobs"],
    "timeout": (0.001, MAX_TIMEOUT_SECONDS),
}
ERRORS = {
    400: "The request is at fault.",
    401: "The key is missing or wrong.",
    403: "It needs an admin key.",
    404: "There is no such model or stream.",
    408: "The request's `timeout` has passed.",
    413: "The body is too large.",
    429: "The queue is full, or a quota is spent. See Retry-After.",
    500: "A worker failed.",
    503: "The mesh cannot serve now.",
}
KEYED, READING, GENERATING = (401, 429), (400, 401, 404, 413, 429), (400, 401, 404, 408, 413, 429, 500, 503)


@dataclass(frozen=True)
class Operation:
    body: type[Body] | None
    reply: type[BaseModel] | None
    errors: tuple[int, ...]
    # The media type of a reply that is not JSON.
    other: str | None = None


OPERATIONS = {
    "/v1/chat/completions": Operation(ChatBody, shapes.ChatCompletion, GENERATING, EVENTS),
    "/v1/completions": Operation(CompletionBody, shapes.Completion, GENERATING, EVENTS),
    "/v1/responses": Operation(ResponseBody, shapes.Response, GENERATING, EVENTS),
    "/v1/messages": Operation(MessageBody, shapes.Message, GENERATING, EVENTS),
    "/v1/messages/count_tokens": Operation(MessageBody, shapes.TokenCount, READING),
    "/v1/streams/{name}": Operation(None, None, GENERATING, EVENTS),
    "/v1/models": Operation(None, shapes.ModelList, KEYED),
    "/v1/models/{name}": Operation(None, shapes.ModelCard, (*KEYED, 404)),
    "/tokenize": Operation(TokenizeBody, shapes.Tokens, READING),
    "/detokenize": Operation(DetokenizeBody, shapes.Detokenized, READING),
    "/health": Operation(None, shapes.Health, ()),
    "/ready": Operation(None, shapes.Health, (503,)),
    "/metrics": Operation(None, None, (401, 403), TEXT),
}


class _AsBodiesAreRead(GenerateJsonSchema):
    """Adds what `Body` and the core do beyond the fields' types."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, kind = super().model_schema(schema), schema["cls"]
        if not issubclass(kind, Body):
            return result
        properties = result["properties"]
        for name, described in properties.items():
            notes = {key: described.pop(key) for key in ("default", "description") if key in described}
            choices = described.pop("anyOf", None) or [described]
            for choice in choices:
                if name in LIMITS and choice.get("type") in ("integer", "number"):
                    choice["minimum"], choice["maximum"] = LIMITS[name]
                if name in ("messages", "input") and choice.get("type") == "array":
                    choice["minItems"] = 1
            if name not in result.get("required", ()) and {"type": "null"} not in choices:
                choices.append({"type": "null"})
            properties[name] = {**({"anyOf": choices} if choices[1:] else choices[0]), **notes}
        result["maxProperties"] = MAX_KEYS
        for name, neutral in kind.refused_options().items():
            properties[name] = {"enum": [*neutral, None], "description": "Not implemented."}
        for name, field in kind.other_names.items():
            properties[name] = {"description": f"Refused, unless it repeats `{field}`."}
        return result

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def document(app: FastAPI) -> Json:
    kinds: list[type[BaseModel]] = [shapes.Error, shapes.AnthropicError]
    kinds += [kind for each in OPERATIONS.values() for kind in (each.body, each.reply) if kind]
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsBodiesAreRead,
    )
    routes = app.openapi()
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    paths = {
        path: {method: _described(path, known) for method, known in methods.items()}
        for path, methods in routes["paths"].items()
        if path != "/" and not path.startswith(("/admin/", "/console/", "/openapi"))
    }
    return {**routes, "paths": paths, "components": {"schemas": schemas["$defs"], "securitySchemes": keys}}


def _described(path: str, known: Json) -> Json:
    operation = OPERATIONS[path]
    error = shapes.AnthropicError if path.startswith("/v1/messages") else shapes.Error
    content = _json(operation.reply) if operation.reply else {}
    if operation.other:
        content[operation.other] = {}
    responses = {"200": {"description": "The reply.", "content": content}}
    responses |= {
        str(code): {"description": ERRORS[code], "content": _json(error)} for code in operation.errors
    }
    described = {**known, "responses": responses}
    if operation.body:
        described["requestBody"] = {"required": True, "content": _json(operation.body)}
    if 401 in operation.errors:
        described["security"] = [{"bearer": []}, {"header": []}]
    return described


def _json(kind: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
