"""Encodes a generation's deltas as a Messages API message, or as the stream of events that builds one."""

import contextlib
from collections.abc import Iterator

from pydantic_core import from_json

from daybreak_core.chat.messages import Json
from gateway.api.anthropic import schemas
from gateway.api.anthropic.bodies import MessageBody
from gateway.api.http.errors import Failure
from gateway.api.http.reply import BlockReply, OutputBlock
from gateway.streaming.generation import Generation

STOP_REASONS: dict[str, schemas.StopReason] = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
}
# For each kind of block, the `type` of its delta events and the field that holds their text.
DELTA_TYPES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# The signature of every thinking block. It is never verified, but clients send back only signed blocks.
SIGNATURE = "unsigned"


class MessageReply(BlockReply[MessageBody]):
    """Encodes generated output as a /v1/messages response: one JSON message, or server-sent events."""

    def __init__(self, generation: Generation, body: MessageBody) -> None:
        super().__init__(generation, body)
        self._shows_reasoning = body.thinking.display != "omitted"

    def opening(self) -> str:
        usage = {**self._usage(), "output_tokens": 0, "output_tokens_details": None}
        message = {**self._head(), "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self._encode_events([{"type": "message_start", "message": message}])

    def closing(self) -> str:
        end = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self._encode_events([end, {"type": "message_stop"}])

    def failure(self, failure: Failure) -> str:
        return self._encode_events([failure.for_anthropic()])

    def _reply(self) -> schemas.AnthropicMessage:
        content = [_content(block) for block in self._blocks]
        return {**self._head(), "content": content, **self._stop(), "usage": self._usage()}

    def _head(self) -> schemas.MessageFields:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.revision.model.name,
            "seed": self._generation.seed,
        }

    def _stop(self) -> schemas.StopFields:
        """Return Anthropic's `stop_reason` and `stop_sequence` fields. Generation must have ended."""
        last = self._final_delta
        assert last is not None
        reason = STOP_REASONS[str(last.finish_reason)]
        if reason == "end_turn" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        if reason == "max_tokens" and self._generation.usage().completion_tokens != self._body.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> schemas.MessageUsage:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _start_events(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _delta_event(self, block: OutputBlock, piece: str) -> Json:
        kind, name = DELTA_TYPES[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: piece}}

    def _stop_events(self, block: OutputBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}


def _content(block: OutputBlock) -> schemas.OutputContent:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.pieces else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: OutputBlock) -> Json:
    """Return a tool call's arguments as an object, which this API requires. Empty arguments give `{}`.

    A truncated call is parsed as partial JSON, as Anthropic's client does with a stream. Arguments that are
    invalid JSON, or are not an object, are returned as text under the key `INVALID_JSON`.
    """
    with contextlib.suppress(ValueError):
        value = from_json(call.text or "{}", allow_partial=not call.is_complete, allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return {"INVALID_JSON": call.text}
