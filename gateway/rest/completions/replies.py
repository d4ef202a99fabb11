"""Deltas in OpenAI's shapes: as chunks of a stream, or joined into one reply."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeVar

from daybreak.v1.inference_pb2 import TokenLogprobs, ToolCallDelta
from families.chat import Json
from families.detokenizer import Detokenizer
from families.spellings import well_formed
from gateway.choice import Delta, joined
from gateway.generation import Generation
from gateway.request import Text
from gateway.rest.completions.bodies import ChatBody, ChoicesBody, CompletionBody
from gateway.rest.encoding import SLICE_ITEMS, encode, encode_long
from gateway.rest.failures import Failure
from gateway.rest.reply import ReplyFormat

B = TypeVar("B", bound=ChoicesBody)

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
DONE = "data: [DONE]\n\n"


class ChoicesReply(ReplyFormat[B]):
    id_prefix: str
    chunk_object: str
    reply_object: str
    sends_role = False

    def __init__(self, generation: Generation, body: B) -> None:
        super().__init__(generation, body)
        self._tokenizer = generation.revision.tokenizer
        self._with_token_ids = body.return_token_ids
        self._with_logprobs = generation.request.logprobs is not None
        self._with_usage = body.stream_options.continuous_usage_stats
        self._sent = generation.position.among(generation.choices)  # A copy, which follows the stream.

    @property
    def _head(self) -> Json:
        generation = self._generation
        return {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object,
            "created": generation.created,
            "model": generation.revision.model.name,
            "system_fingerprint": generation.revision.name,
            "seed": generation.seed,
        }

    def whole(self, deltas: Sequence[Delta]) -> str:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        choices = [self._choice(joined(by_choice[index]), streamed=False) for index in sorted(by_choice)]
        reply = {**self._head, "object": self.reply_object, "choices": choices, "usage": self._usage()}
        return encode_long(reply) if self.is_slow(deltas) else encode(reply)

    def events(self, deltas: Sequence[Delta]) -> str:
        events, encoded = [], encode_long if self.is_slow(deltas) else encode
        for delta in deltas:
            for choice in self._chunks(delta):
                chunk = {**self._head, "choices": [choice]}
                if self._with_usage:
                    chunk["usage"] = self._usage(sum(self._sent.offsets))
                event_id = f"\nid: {self._sent.event_id()}" if self._generation.journal else ""
                events.append(f"data: {encoded(chunk)}{event_id}\n\n")
        return "".join(events)

    def closing(self) -> str:
        if not self._body.stream_options.include_usage:
            return DONE
        return f"data: {encode({**self._head, 'choices': [], 'usage': self._usage()})}\n\n{DONE}"

    def failure(self, failure: Failure) -> str:
        return f"data: {encode(failure.for_openai())}\n\n{DONE}"

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> Json: ...

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        """Yield the role, the content and the finish reason apart, and advance `_sent` before each.

        Many clients read content only from chunks that have neither a role nor a finish reason.
        """
        sent, index = self._sent, delta.index
        if self.sends_role and delta.offset == 0 and index not in sent.role_only | sent.reason_missing:
            sent.role_only.add(index)
            yield self._empty_choice(index, {"role": "assistant", "content": ""}, None)
        sent.role_only.discard(index)
        sent.offsets[index] = delta.offset + len(delta.token_ids)
        if not delta.finish_reason:
            yield self._choice(delta, streamed=True)
            return
        if index not in sent.reason_missing and self._has_content(delta):
            sent.reason_missing.add(index)
            yield self._choice(delta, streamed=True) | {"finish_reason": None}
        sent.finished.add(index)
        yield self._empty_choice(index, {}, delta.finish_reason)

    def _has_content(self, delta: Delta) -> bool:
        lists_tokens = delta.token_ids and (self._with_logprobs or self._with_token_ids)
        return bool(delta.text or delta.reasoning or delta.tool_calls or lists_tokens)

    @abstractmethod
    def _no_content(self, message: Json) -> Json:
        """Return what `_content` would for a chunk without tokens. A chat's `delta` is `message`."""

    def _empty_choice(self, index: int, message: Json, finish_reason: str | None) -> Json:
        choice = {"index": index, **self._no_content(message), "finish_reason": finish_reason}
        return choice | {"token_ids": []} if self._with_token_ids else choice

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        choice = {
            "index": delta.index,
            **self._content(delta, streamed),
            "finish_reason": delta.finish_reason,
        }
        if not streamed:
            choice.setdefault("logprobs", None)
        if self._with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self, sent: int | None = None) -> Json:
        """`sent` is how many tokens the stream has carried, if the generation may be ahead of it."""
        usage = self._generation.usage()
        tokens = usage.completion_tokens if sent is None else sent
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": usage.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": min(usage.reasoning_tokens, tokens)},
        }

    def _spelling(self, token_id: int) -> str:
        """Parts of characters are escaped, so that different tokens look different."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(ChoicesReply[ChatBody]):
    id_prefix, chunk_object, reply_object = "chatcmpl", "chat.completion.chunk", "chat.completion"
    sends_role = True

    def _no_content(self, message: Json) -> Json:
        return {"delta": message, "logprobs": {"content": []}} if self._with_logprobs else {"delta": message}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        message: Json
        if not streamed:
            message = {"role": "assistant", "content": delta.text}
        else:
            message = {"content": delta.text} if delta.text else {}
        if delta.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [_call(call, streamed) for call in delta.tool_calls]
            if not streamed:
                message["content"] = delta.text or None
        content: Json = {"delta" if streamed else "message": message}
        if self._with_logprobs:
            content["logprobs"] = {"content": [self._position(entry) for entry in delta.logprobs]}
        return content

    def _position(self, entry: TokenLogprobs) -> Json:
        likeliest = list(map(self._token, entry.top_token_ids, entry.top_logprobs))
        return {**self._token(entry.token_id, entry.logprob), "top_logprobs": likeliest}

    def _token(self, token_id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._spelling(token_id), "logprob": _finite(logprob), "bytes": data}


class CompletionReply(ChoicesReply[CompletionBody]):
    id_prefix, chunk_object, reply_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body)
        self._echo = body.echo
        self._cursors: dict[int, _Cursor] = {}

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """A choice's first delta echoes its prompt, which for a long one is seconds of work."""
        choices = self._generation.choices
        return self._echo and any(
            delta.offset == 0 and len(choices[delta.index].prompt.token_ids) > SLICE_ITEMS for delta in deltas
        )

    def _has_content(self, delta: Delta) -> bool:
        return (self._echo and delta.offset == 0) or super()._has_content(delta)

    def _no_content(self, message: Json) -> Json:
        if not self._with_logprobs:
            return {"text": ""}
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {"text": "", "logprobs": {column: [] for column in columns}}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        echoed_ids, echoed = self._echoed(delta.index) if self._echo and delta.offset == 0 else ((), "")
        if not self._with_logprobs:
            return {"text": echoed + delta.text}

        if delta.index not in self._cursors:  # A resumed stream begins in the middle of the text.
            start = len(self._echoed(delta.index)[1]) if self._echo and delta.offset else len(echoed)
            self._cursors[delta.index] = cursor = _Cursor(self._generation.revision.detokenizer(), start)
            cursor.pass_over(self._generation.choices[delta.index].token_ids[: delta.offset])
        in_prompt = _Cursor(Detokenizer(self._tokenizer), 0)
        offsets = in_prompt.pass_over(echoed_ids)
        # Counted from the end, since the tokens may begin with a BOS that the text lacks.
        offsets = [max(offset + len(echoed) - in_prompt.offset, 0) for offset in offsets]
        entries = [*delta.prompt_logprobs, *delta.logprobs]
        unpredicted = [None] if echoed_ids else []  # Nothing comes before the first token.
        logprobs = {
            "tokens": [self._spelling(token_id) for token_id in (*echoed_ids, *delta.token_ids)],
            "token_logprobs": [*unpredicted, *(_finite(entry.logprob) for entry in entries)],
            "top_logprobs": [*unpredicted, *map(self._likeliest, entries)],
            "text_offset": offsets + self._cursors[delta.index].pass_over(delta.token_ids),
        }
        return {"text": echoed + delta.text, "logprobs": logprobs}

    def _echoed(self, index: int) -> tuple[Sequence[int], str]:
        request = self._generation.request
        source, token_ids = (
            request.prompts[index // request.n],
            self._generation.choices[index].prompt.token_ids,
        )
        return token_ids, well_formed(source.text) if isinstance(source, Text) else self._tokenizer.decode(
            token_ids
        )

    def _likeliest(self, entry: TokenLogprobs) -> dict[str, float]:
        pairs = [*zip(entry.top_token_ids, entry.top_logprobs, strict=True), (entry.token_id, entry.logprob)]
        return {self._spelling(token_id): _finite(logprob) for token_id, logprob in pairs}


class _Cursor:
    """Tells at which character of a text each token starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self.offset = offset

    def pass_over(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self.offset)
            self.offset += len(self._detokenizer.add(token_id))
        return offsets


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _call(call: ToolCallDelta, streamed: bool) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    whole = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"index": call.index, **whole} if streamed else whole
