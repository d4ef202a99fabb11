"""Encodes a generation's deltas as a Responses API object, or as the stream of events that builds one."""

import itertools
from collections.abc import Iterable, Iterator

from daybreak_core.chat.messages import Json
from gateway.api.http.errors import Failure
from gateway.api.http.reply import BlockReply, OutputBlock
from gateway.api.openai.responses import schemas
from gateway.api.openai.responses.bodies import NamespaceTool, ResponseBody
from gateway.streaming.generation import Generation

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply[ResponseBody]):
    """Encodes generated output as a /v1/responses response: one JSON object, or server-sent events.

    Each run of reasoning, run of text or tool call becomes one output item.
    """

    def __init__(self, generation: Generation, body: ResponseBody) -> None:
        super().__init__(generation, body)
        self._sequence_numbers = itertools.count()

    def opening(self) -> str:
        response = self._response_so_far()
        return self._encode_events(
            {"type": f"response.{s}", "response": response} for s in ("created", "in_progress")
        )

    def closing(self) -> str:
        response = self._response_so_far()
        return self._encode_events([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, failure: Failure) -> str:
        """Return an `error` event followed by a `response.failed` event.

        Some clients read only the first event, and only its nested `error`. Others read only the second.
        """
        error = failure.for_openai()["error"]
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(failure.status, "server_error")
        response = self._response_so_far() | {
            "status": "failed",
            "error": {"code": code, "message": failure.message},
        }
        return self._encode_events(
            [{**error, "type": "error", "error": error}, {"type": "response.failed", "response": response}]
        )

    def _join(self, events: Iterable[str]) -> str:
        """Number the events, in a last member of each one's JSON object, and join them."""
        text = ""
        for event in events:
            text += event.removesuffix("}\n\n") + f',"sequence_number":{next(self._sequence_numbers)}}}\n\n'
        return text

    def _response_so_far(self) -> Json:
        """Return the `response` object for a stream event, with the output generated so far.

        Until generation ends, its status is "in_progress" and its usage is null.
        """
        if self._final_delta is None:
            return {**self._reply(), "status": "in_progress", "usage": None}
        return {**self._reply()}

    def _reply(self) -> schemas.ResponseObject:
        body, generation, choice = self._body, self._generation, self._body.tool_choice
        sampling = body.sampling_values()
        is_truncated = self._final_delta is not None and self._final_delta.finish_reason == "length"
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": generation.created,
            "model": self._generation.revision.model.name,
            "seed": generation.seed,
            "status": "incomplete" if is_truncated else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": self._usage(),
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": choice.type
            if choice.mode_and_names()[1] is None
            else choice.model_dump(exclude_unset=True),
            "parallel_tool_calls": body.parallel_tool_calls,
        }

    def _usage(self) -> schemas.ResponseUsage:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _item(self, block: OutputBlock) -> schemas.OutputItem:
        item: schemas.ItemFields = {
            "id": self._id(block),
            "status": "completed" if block.is_complete else "incomplete",
        }
        if block.kind == "call":
            return schemas.OutputCall(
                {
                    **item,
                    "type": "function_call",
                    "call_id": block.call_id,
                    **self._function_name(block.name),
                    "arguments": block.text,
                }
            )
        if block.kind == "text":
            texts = [_output_text(block)] if block.pieces else []
            return schemas.OutputMessage({**item, "type": "message", "role": "assistant", "content": texts})
        reasoning = [_reasoning_text(block)] if block.pieces else []
        return schemas.OutputReasoning({**item, "type": "reasoning", "summary": [], "content": reasoning})

    def _function_name(self, called: str) -> schemas.FunctionName:
        """Split a called tool's name of the form NAMESPACE.NAME into `namespace` and `name` fields.

        A name that does not begin with one of the request's tool namespaces is returned whole, as `name`.
        """
        for tool in self._body.tools:
            if isinstance(tool, NamespaceTool) and called.startswith(f"{tool.name}."):
                return {"namespace": tool.name, "name": called.removeprefix(f"{tool.name}.")}
        return {"name": called}

    def _id(self, block: OutputBlock) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._generation.id}{block.index}"

    def _item_event(self, block: OutputBlock, kind: str, **fields: object) -> Json:
        """Return an event of the type `kind` about a block's output item, with the given extra fields."""
        event = {"type": kind, "item_id": self._id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith(EVENT_PREFIXES["text"]):
            event["logprobs"] = []
        return event

    def _start_events(self, block: OutputBlock) -> Iterator[Json]:
        item = {**self._item(block), "status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._item_event(block, "response.content_part.added", part=_part(block))

    def _delta_event(self, block: OutputBlock, piece: str) -> Json:
        return self._item_event(block, f"{EVENT_PREFIXES[block.kind]}.delta", delta=piece)

    def _stop_events(self, block: OutputBlock) -> Iterator[Json]:
        if block.kind == "call":
            yield self._item_event(
                block,
                f"{EVENT_PREFIXES['call']}.done",
                arguments=block.text,
                **self._function_name(block.name),
            )
        else:
            yield self._item_event(block, f"{EVENT_PREFIXES[block.kind]}.done", text=block.text)
            yield self._item_event(block, "response.content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}


def _part(block: OutputBlock) -> schemas.OutputText | schemas.ReasoningText:
    return _reasoning_text(block) if block.kind == "reasoning" else _output_text(block)


def _reasoning_text(block: OutputBlock) -> schemas.ReasoningText:
    return {"type": "reasoning_text", "text": block.text}


def _output_text(block: OutputBlock) -> schemas.OutputText:
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
