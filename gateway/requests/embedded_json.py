"""Parses and limits the JSON that a request carries inside strings: schemas and tool-call arguments.

The size check of the request's body treats these as plain strings, so their JSON is checked here.
"""

from dataclasses import replace

from daybreak_core.chat.messages import Chat, Json
from daybreak_core.errors import RequestError
from gateway.requests.json_limits import JsonReader
from gateway.requests.request import GenerationRequest

# OpenAI's {"name", "schema"} object and a tool definition wrap a schema under one of these keys. None of them
# is a JSON Schema keyword, so a wrapper that was mistaken for the schema would allow any JSON.
_WRAPPED_KEYS = frozenset(("schema", "json_schema", "function", "parameters", "input_schema", "inputSchema"))
_WRAPPER_LABELS = frozenset(("name", "title", "description", "strict", "$schema", "$id"))
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "custom", "object")


def read_embedded_json(request: GenerationRequest, reader: JsonReader) -> GenerationRequest:
    """Return the request with its structured-output schema parsed, if the client sent the schema as text.

    A wrapper such as {"name": ..., "schema": ...} is removed too. A schema sent as text, and the arguments of
    the chat's earlier tool calls, count against the limit on JSON values that `reader` enforces. Raises
    RequestError if they exceed it, or if the schema cannot be read.
    """
    for chat in (prompt for prompt in request.prompts if isinstance(prompt, Chat)):
        # Arguments are only counted, not validated: a model wrote them, and clients send them back as they
        # were.
        for call in (call for message in chat.messages for call in message.tool_calls):
            reader.count(call.arguments, "messages")
    output = request.output_format
    if output is None or output.kind != "json_schema":
        return request
    return replace(request, output_format=replace(output, value=_schema(output.value, output.param, reader)))


def _schema(value: object, param: str, reader: JsonReader) -> Json | bool:
    """Extract the JSON schema from `value`, parsing JSON text and removing wrappers like {"schema": ...}.

    `param` is the request field's path, for error messages. Raises RequestError if there is no schema.
    """
    was_wrapped = False
    while True:
        if isinstance(value, str) and value:
            try:
                value = reader.parse(value, param)
            except ValueError as error:
                reason = f"`{param}` is not valid JSON ({error}). Give a JSON schema."
                raise RequestError(reason, param=param) from None
        if not (isinstance(value, dict) and (key := _wrapped_key(value, param))):
            break
        value, was_wrapped = value[key], True
    is_empty_wrapper = (
        was_wrapped and isinstance(value, dict) and "name" in value and value.keys() <= _WRAPPER_LABELS
    )
    if is_empty_wrapper or not isinstance(value, dict | bool):
        raise RequestError(f"`{param}` has no schema. Give one, as a JSON object.", param=param)
    return value


def _wrapped_key(value: Json, param: str) -> str | None:
    """Return the key under which `value` wraps a schema, or None if `value` is the schema.

    Labels such as `name` and `strict` may stand beside a wrapped schema. Any other key there raises
    RequestError, since either the schema or those keys would go unenforced. An object with `properties` is
    always taken as the schema.
    """
    keys = value.keys() - _WRAPPER_LABELS
    if value.get("type") in _WRAPPER_TYPES:
        keys.discard("type")
    if len(keys) == 1 and keys <= _WRAPPED_KEYS:
        return keys.pop()
    wrapped = [key for key in keys & _WRAPPED_KEYS if isinstance(value[key], dict)]
    if wrapped and "properties" not in keys:
        raise RequestError(
            f"`{param}` has a schema under `{min(wrapped)}`, beside other keys. Give the schema alone.",
            param=param,
        )
    return None
