"""Converts gRPC requests to `GenerationRequest`s, and generated output to gRPC responses."""

from typing import Any, get_args

from daybreak.v1 import inference_pb2 as pb
from daybreak_core.chat.messages import Chat, ImagePart, Json, Message, ToolCall, ToolChoice
from daybreak_core.errors import RequestError
from gateway.errors import quoted
from gateway.requests.embedded_json import read_embedded_json
from gateway.requests.image_urls import image_part
from gateway.requests.json_limits import JsonReader
from gateway.requests.request import GenerationRequest, OutputFormat, PromptSource, TextPrompt, TokensPrompt
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta, TokenUsage, merge_deltas, split_by_choice

CHAT_FIELDS = (
    "tools", "tool_choice", "allowed_tools", "parallel_tool_calls", "reasoning_effort",
    "chat_template_kwargs", "continue_final_message",
)  # fmt: skip
# A stream that is this many deltas behind has them merged. A response then holds at most the second number,
# which keeps it far below the 4 MiB that a gRPC client takes by default.
MERGE_BACKLOG, MAX_MERGED_DELTAS = 16, 64


def read_request(request: pb.GenerateRequest, *, add_generation_prompt: bool = True) -> GenerationRequest:
    """Convert a `GenerateRequest` to the gateway's request.

    Raises RequestError if fields conflict or cannot be read. Value ranges and a chat's rules are checked
    later. `add_generation_prompt` says whether a chat's prompt ends with the start of the assistant's turn.
    """
    given: dict[str, Any] = {field.name: value for field, value in request.ListFields()}
    reader = JsonReader()
    prompts: list[PromptSource] = []
    if "prompt" in given:
        prompts.append(TextPrompt(given.pop("prompt"), given.pop("add_special_tokens", True)))
    if "prompt_token_ids" in given:
        prompts.append(TokensPrompt(list(given.pop("prompt_token_ids")), "prompt_token_ids"))
    if "messages" in given:
        prompts.append(_read_chat(request, add_generation_prompt, reader))
        given = {name: value for name, value in given.items() if name not in ("messages", *CHAT_FIELDS)}
    if len(prompts) != 1:
        raise RequestError("Give exactly one of `prompt`, `prompt_token_ids` and `messages`.")
    if given.pop("add_special_tokens", False):
        raise RequestError("`add_special_tokens` belongs to a `prompt`. Leave it out.")
    for name in (*CHAT_FIELDS, "max_reasoning_tokens"):
        if name in given and not request.messages:
            raise RequestError(f"`{name}` belongs to a chat. Give `messages` with it.", param=name)
    if "output_format" in given:
        given["output_format"] = _read_format(request.output_format)
    # The remaining fields, including all sampling parameters, have the same names in both classes.
    return read_embedded_json(GenerationRequest(prompts=prompts, **given), reader)


def merge_unsent(deltas: list[Delta]) -> list[Delta]:
    """Merge each choice's deltas if many have piled up behind earlier writes, so that the stream catches up.

    gRPC spends far more on a message than on a token.
    """
    if len(deltas) < MERGE_BACKLOG:
        return deltas
    return [
        merge_deltas(own[start : start + MAX_MERGED_DELTAS])
        for own in split_by_choice(deltas)
        for start in range(0, len(own), MAX_MERGED_DELTAS)
    ]


def write_delta(delta: Delta, generation: Generation, usage: TokenUsage | None) -> pb.GenerateResponse:
    """Convert a delta to a `GenerateResponse`. `usage` is given only for the stream's last response."""
    # Protobuf takes time even over an empty list, but not over None.
    return pb.GenerateResponse(
        request_id=generation.id,
        index=delta.index,
        offset=delta.offset,
        text=delta.text,
        reasoning=delta.reasoning,
        tool_calls=delta.tool_calls or None,
        token_ids=delta.token_ids,
        logprobs=delta.logprobs or None,
        prompt_logprobs=delta.prompt_logprobs or None,
        finish_reason=delta.finish_reason or "",
        stop_string=delta.stop_string or "",
        usage=pb.Usage(**usage._asdict()) if usage else None,
        seed=generation.seed,
        revision=generation.revision.name,
    )


def _read_chat(request: pb.GenerateRequest, add_generation_prompt: bool, reader: JsonReader) -> Chat:
    choice: Any = request.tool_choice or "auto"
    if choice not in get_args(ToolChoice):
        raise RequestError(
            f"`tool_choice` is {quoted(choice)}. Give auto, none or required. Names go in `allowed_tools`.",
            param="tool_choice",
        )
    return Chat(
        [_read_message(message) for message in request.messages],
        add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tools=[_read_tool(tool, f"tools[{i}].parameters", reader) for i, tool in enumerate(request.tools)],
        tool_choice=choice,
        allowed_tools=list(request.allowed_tools) or None,
        parallel_tool_calls=request.parallel_tool_calls or not request.HasField("parallel_tool_calls"),
        reasoning_effort=request.reasoning_effort or None,
        template_kwargs=_read_object(request.chat_template_kwargs, "chat_template_kwargs", reader) or {},
    )


def _read_message(message: pb.ChatMessage) -> Message:
    if message.content and message.parts:
        raise RequestError("One of `messages` has both `content` and `parts`. Give one or the other.")
    return Message(
        message.role,
        (message.content, *map(_read_part, message.parts)),
        message.name or None,
        message.tool_call_id or None,
        tuple(ToolCall(call.name, call.arguments or "{}", call.id or None) for call in message.tool_calls),
        message.reasoning,
    )


def _read_part(part: pb.ContentPart) -> str | ImagePart:
    if not part.HasField("image"):
        return part.text
    if part.image.data and part.image.url:
        raise RequestError("An image has both `data` and `url`. Give one or the other.")
    detail = part.image.detail or "auto"
    return image_part(part.image.url, detail) if part.image.url else ImagePart(part.image.data, detail)


def _read_tool(tool: pb.Tool, param: str, reader: JsonReader) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description or None,
        "parameters": _read_object(tool.parameters, param, reader),
        "strict": tool.strict if tool.HasField("strict") else None,
    }
    return {"type": "function", "function": function}


def _read_format(message: pb.OutputFormat) -> OutputFormat | None:
    kind = message.WhichOneof("kind")
    if kind is None or (kind == "json_object" and not message.json_object):
        return None
    param, value = f"output_format.{kind}", getattr(message, kind)
    return OutputFormat(kind, list(value.texts) if kind == "choice" else value, param)


def _read_object(text: str, param: str, reader: JsonReader) -> Json | None:
    """Parse the field `param`, which holds a JSON object as text. Return None if the text is empty."""
    if not text:
        return None
    try:
        if isinstance(value := reader.parse(text, param), dict):
            return value
        raise ValueError("it is another kind of value")
    except ValueError as error:
        raise RequestError(
            f"`{param}` is no JSON object ({error}). Give one, as text.", param=param
        ) from None
