"""Deltas in OpenAI's shapes: as chunks of a stream, or joined into one reply."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

from daybreak.v1.inference_pb2 import TokenLogprobs, ToolCallDelta
from daybreak_core.chat.messages import Json
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.detokenizer import Detokenizer
from gateway.api.http.encoding import SLICE_ITEMS, EncodedList, encode, encode_long
from gateway.api.http.errors import Failure
from gateway.api.http.reply import ReplyFormat
from gateway.api.openai.completions.bodies import ChatBody, ChoicesBody, CompletionBody
from gateway.requests.limits import MAX_ECHOED_LENGTH, check_echoed_length
from gateway.requests.request import Text, TokenIds
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta, joined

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
        self._spellings: dict[int, str] = {}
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
        return self._encoder(deltas)(reply)

    def events(self, deltas: Sequence[Delta]) -> str:
        events, encoded = [], self._encoder(deltas)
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

    def _encoder(self, deltas: Sequence[Delta]) -> Callable[[object], str]:
        return encode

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
        if token_id not in self._spellings:
            data = self._tokenizer.token_bytes(token_id)
            try:
                self._spellings[token_id] = data.decode() or f"token_id:{token_id}"
            except UnicodeDecodeError:
                self._spellings[token_id] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return self._spellings[token_id]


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
        # By the index of a prompt, what all its choices echo: its text, and its columns of `logprobs`.
        self._prompt_texts: dict[int, str] = {}
        self._prompt_columns: dict[int, dict[str, EncodedList]] = {}
        if self._echo:
            self._check_echoed_ids()

    def _check_echoed_ids(self) -> None:
        """Refuse prompts of token ids whose text is too long to repeat. Only the vocabulary can tell."""
        request = self._generation.request
        prompts = [each.token_ids for each in request.prompts if isinstance(each, TokenIds)]
        if request.n * sum(map(len, prompts)) * self._tokenizer.longest_token > MAX_ECHOED_LENGTH:
            counts = Counter(chain.from_iterable(prompts))
            length = sum(count * len(self._spelling(token_id)) for token_id, count in counts.items())
            check_echoed_length(request.n * length)

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Echoing long prompts, or many, is seconds of work."""
        choices, logprobs = self._generation.choices, self._generation.request.logprobs or 0
        echoed = sum(len(choices[delta.index].prompt.token_ids) for delta in deltas if self._echoes(delta))
        return echoed * (logprobs + 1) > SLICE_ITEMS

    def _echoes(self, delta: Delta) -> bool:
        return self._echo and delta.offset == 0

    def _encoder(self, deltas: Sequence[Delta]) -> Callable[[object], str]:
        return encode_long if any(map(self._echoes, deltas)) else encode

    def _has_content(self, delta: Delta) -> bool:
        return self._echoes(delta) or super()._has_content(delta)

    def _no_content(self, message: Json) -> Json:
        if not self._with_logprobs:
            return {"text": ""}
        columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {"text": "", "logprobs": {column: [] for column in columns}}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        text = self._prompt_text(delta.index) + delta.text if self._echoes(delta) else delta.text
        if not self._with_logprobs:
            return {"text": text}
        if delta.index not in self._cursors:
            start = len(self._prompt_text(delta.index)) if self._echo else 0
            self._cursors[delta.index] = cursor = _Cursor(self._generation.revision.detokenizer(), start)
            # A resumed stream begins in the middle of the reply.
            cursor.pass_over(self._generation.choices[delta.index].token_ids[: delta.offset])
        offsets = self._cursors[delta.index].pass_over(delta.token_ids)
        columns = self._columns(delta.token_ids, delta.logprobs, offsets)
        if not self._echoes(delta):
            return {"text": text, "logprobs": {name: list(items) for name, items in columns.items()}}
        echoed = self._echoed_columns(delta)
        return {"text": text, "logprobs": {name: echoed[name].extended(columns[name]) for name in columns}}

    def _columns(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs], offsets: Iterable[int]
    ) -> dict[str, Iterable[object]]:
        """Return the columns of `logprobs`, lazily. A prompt's first token has no entry, and gets null."""
        unpredicted = [None] * (len(token_ids) - len(entries))
        return {
            "tokens": map(self._spelling, token_ids),
            "token_logprobs": chain(unpredicted, (_finite(entry.logprob) for entry in entries)),
            "top_logprobs": chain(unpredicted, map(self._likeliest, entries)),
            "text_offset": offsets,
        }

    def _echoed_columns(self, delta: Delta) -> dict[str, EncodedList]:
        """Return the columns of the prompt that a choice's first delta echoes, encoded once for all `n`."""
        number = delta.index // self._generation.request.n
        if number not in self._prompt_columns:
            token_ids = self._generation.choices[delta.index].prompt.token_ids
            cursor = _Cursor(Detokenizer(self._tokenizer), 0)
            offsets = cursor.pass_over(token_ids)
            # Counted from the end, since the tokens may begin with a BOS that the text lacks.
            shift = len(self._prompt_text(delta.index)) - cursor.offset
            columns = self._columns(token_ids, delta.prompt_logprobs, (max(at + shift, 0) for at in offsets))
            self._prompt_columns[number] = {name: EncodedList().extended(columns[name]) for name in columns}
        return self._prompt_columns[number]

    def _prompt_text(self, index: int) -> str:
        """Return the text of the prompt that the choice `index` continues."""
        request = self._generation.request
        if (number := index // request.n) not in self._prompt_texts:
            source, token_ids = request.prompts[number], self._generation.choices[index].prompt.token_ids
            text = well_formed(source.text) if isinstance(source, Text) else self._tokenizer.decode(token_ids)
            self._prompt_texts[number] = text
        return self._prompt_texts[number]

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
