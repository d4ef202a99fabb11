"""Bounds the JSON that a request carries inside strings, which the check of its body sees only as text."""

from dataclasses import replace

from families.chat import Chat
from gateway.json_limits import JsonReader
from gateway.request import Request
from mesh.errors import RequestError


def read_embedded_json(request: Request, reader: JsonReader) -> Request:
    """Return the request with its output schema parsed, after counting the values of its calls' arguments."""
    for chat in (prompt for prompt in request.prompts if isinstance(prompt, Chat)):
        # Arguments are not refused for any other fault: a model wrote them, and clients replay history.
        for call in (call for message in chat.messages for call in message.tool_calls):
            reader.count(call.arguments, "messages")
    output = request.output_format
    if output is None or output.kind != "json_schema" or not isinstance(output.value, str):
        return request
    try:
        schema = reader.parse(output.value, output.param)
    except ValueError as error:
        reason = f"`{output.param}` is not valid JSON ({error}). Give a JSON schema."
        raise RequestError(reason, param=output.param) from None
    if not isinstance(schema, dict | bool):
        raise RequestError(f"`{output.param}` has no schema. Give one, as a JSON object.", param=output.param)
    return replace(request, output_format=replace(output, value=schema))
