"""Bounds the JSON that a request carries inside strings, which the check of its body sees only as text."""

from dataclasses import replace

from families.chat import Chat, Json
from gateway.json_limits import JsonReader
from gateway.request import Request
from mesh.errors import RequestError

# OpenAI's {"name", "schema"} and a tool's definition wrap a schema under one of these keys. None is a keyword
# of JSON Schema, so a wrapper that is taken for the schema would allow any JSON.
_WRAPPED_KEYS = frozenset(("schema", "json_schema", "function", "parameters", "input_schema", "inputSchema"))
_WRAPPER_LABELS = frozenset(("name", "title", "description", "strict", "type", "$schema", "$id"))


def read_embedded_json(request: Request, reader: JsonReader) -> Request:
    """Return the request with its output schema parsed, after counting the values of its calls' arguments."""
    for chat in (prompt for prompt in request.prompts if isinstance(prompt, Chat)):
        # Arguments are not refused for any other fault: a model wrote them, and clients replay history.
        for call in (call for message in chat.messages for call in message.tool_calls):
            reader.count(call.arguments, "messages")
    output = request.output_format
    if output is None or output.kind != "json_schema":
        return request
    return replace(request, output_format=replace(output, value=_schema(output.value, output.param, reader)))


def _schema(value: object, param: str, reader: JsonReader) -> Json | bool:
    """Return the schema in `value`, which may be JSON as text, or a wrapper around the schema."""
    while True:
        if isinstance(value, str) and value:
            try:
                value = reader.parse(value, param)
            except ValueError as error:
                reason = f"`{param}` is not valid JSON ({error}). Give a JSON schema."
                raise RequestError(reason, param=param) from None
        if not isinstance(value, dict):
            break
        keys = value.keys() - _WRAPPER_LABELS
        if len(keys) != 1 or keys.isdisjoint(_WRAPPED_KEYS):
            break
        value = value[keys.pop()]
    if not isinstance(value, dict | bool):
        raise RequestError(f"`{param}` has no schema. Give one, as a JSON object.", param=param)
    return value
