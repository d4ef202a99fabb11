"""A choice as a response's output items, and the events that build them."""

import itertools
from collections.abc import Iterable, Iterator

from daybreak_core.chat.messages import Json
from gateway.api.http.errors import Failure
from gateway.api.http.reply import Block, BlockReply
from gateway.api.openai.responses.bodies import ResponseBody
from gateway.streaming.generation import Generation

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseReply(BlockReply[ResponseBody]):
    def __init__(self, generation: Generation, body: ResponseBody) -> None:
        super().__init__(generation, body)
        self._numbers = itertools.count()

    def opening(self) -> str:
        response = self._reply()
        return self._framed(
            {"type": f"response.{s}", "response": response} for s in ("created", "in_progress")
        )

    def closing(self) -> str:
        response = self._reply()
        return self._framed([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, failure: Failure) -> str:
        """Some clients heed only the first event, and only its inner `error`; some only the second."""
        error = failure.for_openai()["error"]
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(failure.status, "server_error")
        response = self._reply() | {"status": "failed", "error": {"code": code, "message": failure.message}}
        return self._framed(
            [{**error, "type": "error", "error": error}, {"type": "response.failed", "response": response}]
        )

    def _framed(self, events: Iterable[Json]) -> str:
        return super()._framed({**event, "sequence_number": next(self._numbers)} for event in events)

    def _reply(self) -> Json:
        body, generation, choice = self._body, self._generation, self._body.tool_choice
        sampling = body.sampling_values()
        is_cut = self._last is not None and self._last.finish_reason == "length"
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": generation.created,
            "model": self._generation.revision.model.name,
            "seed": generation.seed,
            "status": "in_progress" if self._last is None else "incomplete" if is_cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": self._usage() if self._last else None,
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "temperature": sampling["temperature"],
            "top_p": sampling["top_p"],
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": choice.type if choice.rule()[1] is None else choice.model_dump(exclude_unset=True),
            "parallel_tool_calls": body.parallel_tool_calls,
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "completed" if block.is_complete else "incomplete"}
        if block.kind == "call":
            call = {"call_id": block.call_id, **self._body.named(block.name), "arguments": block.text}
            return {**item, "type": "function_call", **call}
        content = [_part(block)] if block.pieces else []
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._generation.id}{block.index}"

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._id(block), "output_index": block.index, **fields}
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith(EVENTS["text"]):
            event["logprobs"] = []
        return event

    def _begun(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "response.content_part.added", part=_part(block))

    def _grown(self, block: Block, piece: str) -> Json:
        return self._about(block, f"{EVENTS[block.kind]}.delta", delta=piece)

    def _ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._about(
                block, f"{EVENTS['call']}.done", arguments=block.text, **self._body.named(block.name)
            )
        else:
            yield self._about(block, f"{EVENTS[block.kind]}.done", text=block.text)
            yield self._about(block, "response.content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
