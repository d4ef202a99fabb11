"""Encodes a generation's deltas as a chat completion or a completion, either streamed or whole."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeVar, cast

from msgspec.structs import replace

from daybreak.v1.inference_pb2 import TokenLogprobs, ToolCallDelta
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.detokenizer import Detokenizer
from gateway.api.http.encoding import SLICE_ITEMS, TEXT_SLOT, EncodedList, EventTemplate, encode, encode_long
from gateway.api.http.errors import Failure
from gateway.api.http.reply import ReplyFormat
from gateway.api.openai.completions import schemas
from gateway.api.openai.completions.bodies import ChatBody, ChoicesBody, CompletionBody
from gateway.requests.limits import MAX_ECHOED_LENGTH, check_echoed_length
from gateway.requests.request import TextPrompt, TokensPrompt
from gateway.streaming.generation import Generation
from gateway.streaming.output_processor import Delta, merge_deltas, split_by_choice

B = TypeVar("B", bound=ChoicesBody)
C = TypeVar("C", bound=schemas.ChoiceFields)

MIN_LOGPROB = -9999.0  # Lower values are reported as this, because JSON has no infinity.
DONE = "data: [DONE]\n\n"


class ChoicesReply(ReplyFormat[B]):
    """Encodes replies for /v1/chat/completions and /v1/completions, as the base class of both formats.

    Handles what the two share: the order of streamed chunks, token usage, and SSE event ids.
    """

    id_prefix: str
    chunk_object: str
    # Whether each choice of a stream begins with a chunk that has only the role.
    sends_role = False

    def __init__(self, generation: Generation, body: B) -> None:
        super().__init__(generation, body)
        self._tokenizer = generation.revision.tokenizer
        self._token_texts: dict[int, str] = {}
        self._with_token_ids = body.return_token_ids
        self._with_logprobs = generation.request.logprobs is not None
        self._with_usage = body.stream_options.continuous_usage_stats
        # How much of each choice the client has. This is a copy, which advances with every chunk.
        self._sent = generation.position.copy()
        # Whether two chunks in the middle of a choice differ in nothing but their text.
        self._has_plain_chunks = not (
            self._with_token_ids or self._with_logprobs or self._with_usage or generation.journal
        )
        # The templates of such chunks by choice index. They name the revision, which a fallback changes.
        self._text_templates: dict[int, EventTemplate] = {}
        self._reasoning_templates: dict[int, EventTemplate] = {}
        self._revision = generation.revision

    def whole(self, deltas: Sequence[Delta]) -> str:
        outputs = [merge_deltas(own) for own in split_by_choice(deltas)]
        return self._encoder(outputs)(self._reply(outputs))

    def events(self, deltas: Sequence[Delta]) -> str:
        if self._revision is not self._generation.revision:
            self._revision = self._generation.revision
            self._text_templates, self._reasoning_templates = {}, {}
        events = ""
        for delta in deltas:
            is_plain = self._has_plain_chunks and delta.offset and not delta.finish_reason
            if is_plain and delta.text and not (delta.reasoning or delta.tool_calls):
                template = self._text_templates.get(delta.index) or self._new_template(delta)
                events += template.fill(delta.text)
            elif is_plain and delta.reasoning and not (delta.text or delta.tool_calls):
                template = self._reasoning_templates.get(delta.index) or self._new_template(delta)
                events += template.fill(delta.reasoning)
            else:
                events += self._encode_chunks(delta)
        return events

    def _new_template(self, delta: Delta) -> EventTemplate:
        """Make and keep the template for chunks like that of `delta`, which has either text or reasoning."""
        slots = replace(delta, text=delta.text and TEXT_SLOT, reasoning=delta.reasoning and TEXT_SLOT)
        templates = self._text_templates if delta.text else self._reasoning_templates
        templates[delta.index] = EventTemplate(self._encode_chunks(slots))
        return templates[delta.index]

    def _encode_chunks(self, delta: Delta) -> str:
        """Return the server-sent events for one delta."""
        events, to_json = "", self._encoder((delta,))
        for choice in self._chunk_choices(delta):
            chunk = self._chunk([choice])
            if self._with_usage:
                chunk = self._add_usage(chunk, sum(self._sent.offsets))
            event_id = f"\nid: {self._sent.event_id()}" if self._generation.journal else ""
            events += f"data: {to_json(chunk)}{event_id}\n\n"
        return events

    def closing(self) -> str:
        if not self._body.stream_options.include_usage:
            return DONE
        return f"data: {encode(self._add_usage(self._chunk([])))}\n\n{DONE}"

    def failure(self, failure: Failure) -> str:
        return f"data: {encode(failure.for_openai())}\n\n{DONE}"

    @abstractmethod
    def _reply(self, outputs: Iterable[Delta]) -> schemas.ChatCompletion | schemas.Completion:
        """Return the JSON response to a request that is not streamed.

        `outputs` has one delta for each choice, which holds that choice's entire output.
        """

    @abstractmethod
    def _content_choice(self, delta: Delta) -> schemas.ChunkChoice:
        """Return the `choices` entry of a streamed chunk that carries the output in `delta`.

        The finish reason is left out, since it is sent in a chunk of its own.
        """

    @abstractmethod
    def _empty_choice(self, index: int, finish_reason: str | None) -> schemas.ChunkChoice:
        """Return the `choices` entry of a streamed chunk that opens or ends the choice `index`.

        The entry has no tokens. With a `finish_reason`, it ends the choice. With None, it announces the
        assistant's role.
        """

    def _encoder(self, deltas: Sequence[Delta]) -> Callable[[object], str]:
        """Return the function that serializes a reply or chunk made from `deltas` to JSON.

        A subclass overrides this to encode very long output in steps.
        """
        return encode

    def _common_fields(self) -> schemas.CommonFields:
        generation = self._generation
        return {
            "id": f"{self.id_prefix}-{generation.id}",
            "created": generation.created,
            "model": generation.revision.model.name,
            "system_fingerprint": generation.revision.name,
            "seed": generation.seed,
        }

    def _chunk(self, choices: list[schemas.ChunkChoice]) -> schemas.StreamChunk:
        return {**self._common_fields(), "object": self.chunk_object, "choices": choices}

    def _add_usage(
        self, chunk: schemas.StreamChunk, num_sent_tokens: int | None = None
    ) -> schemas.UsageChunk:
        return {**chunk, "usage": self._usage(num_sent_tokens)}

    def _chunk_choices(self, delta: Delta) -> Iterator[schemas.ChunkChoice]:
        """Split a delta into up to three streamed chunks, and yield the `choices` entry of each.

        The role, the content and the finish reason go in separate chunks, because many clients read content
        only from chunks that have neither a role nor a finish reason. A resumed stream skips the chunks that
        the client already has. The stream's position, `self._sent`, is advanced before each yield, so that
        resuming from a chunk's event id continues after that chunk.
        """
        sent, index = self._sent, delta.index
        if self.sends_role and delta.offset == 0 and index not in sent.role_only | sent.reason_missing:
            sent.role_only.add(index)
            yield self._add_token_ids(self._empty_choice(index, None), ())
        sent.role_only.discard(index)
        sent.offsets[index] = delta.offset + len(delta.token_ids)
        if not delta.finish_reason:
            yield self._add_token_ids(self._content_choice(delta), delta.token_ids)
            return
        if index not in sent.reason_missing and self._has_content(delta):
            sent.reason_missing.add(index)
            yield self._add_token_ids(self._content_choice(delta), delta.token_ids)
        sent.finished.add(index)
        yield self._add_token_ids(self._empty_choice(index, delta.finish_reason), ())

    def _has_content(self, delta: Delta) -> bool:
        """Return whether a delta has anything to show other than its finish reason."""
        lists_tokens = delta.token_ids and (self._with_logprobs or self._with_token_ids)
        return bool(delta.text or delta.reasoning or delta.tool_calls or lists_tokens)

    def _add_token_ids(self, choice: C, token_ids: Sequence[int]) -> C:
        """Add `token_ids` to a choice if the request has `return_token_ids`, and return the choice."""
        if self._with_token_ids:
            choice["token_ids"] = list(token_ids)
        return choice

    def _usage(self, num_sent_tokens: int | None = None) -> schemas.CompletionUsage:
        """Return the request's token counts, as OpenAI's `usage` object.

        If given, `num_sent_tokens` is reported as `completion_tokens`. A streamed chunk needs this because
        more tokens may have been generated than have been sent.
        """
        usage = self._generation.usage()
        tokens = usage.completion_tokens if num_sent_tokens is None else num_sent_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": usage.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": min(usage.reasoning_tokens, tokens)},
        }

    def _token_text(self, token_id: int) -> str:
        """Return the text that stands for a token in log-probabilities.

        A token that is not valid UTF-8 on its own is shown as escaped bytes, and an empty token by its id, so
        that such tokens do not collide as keys of `top_logprobs`.
        """
        if token_id not in self._token_texts:
            data = self._tokenizer.token_bytes(token_id)
            try:
                self._token_texts[token_id] = data.decode() or f"token_id:{token_id}"
            except UnicodeDecodeError:
                self._token_texts[token_id] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return self._token_texts[token_id]


class ChatReply(ChoicesReply[ChatBody]):
    """Encodes generated output as a /v1/chat/completions response: one JSON object, or streamed chunks."""

    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"
    sends_role = True

    def _reply(self, outputs: Iterable[Delta]) -> schemas.ChatCompletion:
        return {
            **self._common_fields(),
            "object": "chat.completion",
            "choices": [self._add_token_ids(self._choice(output), output.token_ids) for output in outputs],
            "usage": self._usage(),
        }

    def _choice(self, output: Delta) -> schemas.ChatChoice:
        message: schemas.AssistantMessage = {"role": "assistant", "content": output.text}
        if output.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = list(map(_tool_call, output.tool_calls))
            message["content"] = output.text or None
        return {
            "index": output.index,
            "message": message,
            "logprobs": self._logprobs(output) if self._with_logprobs else None,
            "finish_reason": cast(schemas.FinishReason, output.finish_reason),
        }

    def _content_choice(self, delta: Delta) -> schemas.ChatChunkChoice:
        message: schemas.MessageChunk = {"content": delta.text} if delta.text else {}
        if delta.reasoning and self._body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = list(map(_tool_call_chunk, delta.tool_calls))
        choice: schemas.ChatChunkChoice = {"index": delta.index, "delta": message, "finish_reason": None}
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(delta)
        return choice

    def _empty_choice(self, index: int, finish_reason: str | None) -> schemas.ChatChunkChoice:
        message: schemas.MessageChunk = {} if finish_reason else {"role": "assistant", "content": ""}
        choice: schemas.ChatChunkChoice = {"index": index, "delta": message, "finish_reason": finish_reason}
        if self._with_logprobs:
            choice["logprobs"] = {"content": []}
        return choice

    def _logprobs(self, delta: Delta) -> schemas.ChatLogprobs:
        return {"content": [self._position(entry) for entry in delta.logprobs]}

    def _position(self, entry: TokenLogprobs) -> schemas.ChatTokenLogprob:
        top_logprobs = list(map(self._token, entry.top_token_ids, entry.top_logprobs))
        return {**self._token(entry.token_id, entry.logprob), "top_logprobs": top_logprobs}

    def _token(self, token_id: int, logprob: float) -> schemas.TopLogprob:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._token_text(token_id), "logprob": _finite(logprob), "bytes": data}


class CompletionReply(ChoicesReply[CompletionBody]):
    """Encodes the reply of /v1/completions. With `echo`, each choice begins with its prompt."""

    id_prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body)
        self._echo = body.echo
        self._text_offsets: dict[int, _TextOffsets] = {}  # By choice index.
        # By prompt index, what all choices of the prompt echo: its text, and its columns of `logprobs`.
        self._prompt_texts: dict[int, str] = {}
        self._prompt_columns: dict[int, dict[str, EncodedList]] = {}
        if self._echo:
            self._check_echoed_ids()

    def _check_echoed_ids(self) -> None:
        """Raise RequestError if prompts given as token ids would decode to too much text for `echo`.

        Text prompts are checked earlier, when the body is parsed. Token ids must wait for the model's
        tokenizer.
        """
        request = self._generation.request
        prompts = [each.token_ids for each in request.prompts if isinstance(each, TokensPrompt)]
        if request.n * sum(map(len, prompts)) * self._tokenizer.max_token_length > MAX_ECHOED_LENGTH:
            counts = Counter(chain.from_iterable(prompts))
            length = sum(count * len(self._token_text(token_id)) for token_id, count in counts.items())
            check_echoed_length(request.n * length)

    def is_slow(self, deltas: Sequence[Delta]) -> bool:
        """Return whether `deltas` echo so many prompt tokens that encoding them could take seconds."""
        if not self._echo:
            return False
        choices, logprobs = self._generation.choices, self._generation.request.logprobs or 0
        echoed = sum(len(choices[delta.index].prompt.token_ids) for delta in deltas if self._echoes(delta))
        return echoed * (logprobs + 1) > SLICE_ITEMS

    def _echoes(self, delta: Delta) -> bool:
        """Return whether to put the prompt before `delta`.

        With `echo`, the prompt goes before the first delta of each choice.
        """
        return self._echo and delta.offset == 0

    def _encoder(self, deltas: Sequence[Delta]) -> Callable[[object], str]:
        return encode_long if self._echo and any(map(self._echoes, deltas)) else encode

    def _has_content(self, delta: Delta) -> bool:
        return self._echoes(delta) or super()._has_content(delta)

    def _reply(self, outputs: Iterable[Delta]) -> schemas.Completion:
        return {
            **self._common_fields(),
            "object": "text_completion",
            "choices": [self._add_token_ids(self._choice(output), output.token_ids) for output in outputs],
            "usage": self._usage(),
        }

    def _choice(self, output: Delta) -> schemas.CompletionChoice:
        return {
            "index": output.index,
            "text": self._text(output),
            "logprobs": self._logprobs(output) if self._with_logprobs else None,
            "finish_reason": cast(schemas.FinishReason, output.finish_reason),
        }

    def _content_choice(self, delta: Delta) -> schemas.CompletionChunkChoice:
        text = self._text(delta)
        choice: schemas.CompletionChunkChoice = {"index": delta.index, "text": text, "finish_reason": None}
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(delta)
        return choice

    def _empty_choice(self, index: int, finish_reason: str | None) -> schemas.CompletionChunkChoice:
        choice: schemas.CompletionChunkChoice = {"index": index, "text": "", "finish_reason": finish_reason}
        if self._with_logprobs:
            choice["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        return choice

    def _text(self, delta: Delta) -> str:
        return self._prompt_text(delta.index) + delta.text if self._echoes(delta) else delta.text

    def _logprobs(self, delta: Delta) -> schemas.CompletionLogprobs:
        """Return the `logprobs` object for a delta's tokens. An echoed prompt's tokens are listed first.

        This advances the choice's text offset, so call it once for each delta, in order.
        """
        if delta.index not in self._text_offsets:
            start = len(self._prompt_text(delta.index)) if self._echo else 0
            tracker = _TextOffsets(self._generation.revision.detokenizer(), start)
            # A resumed stream begins in the middle of the reply.
            tracker.advance(self._generation.choices[delta.index].token_ids[: delta.offset])
            self._text_offsets[delta.index] = tracker
        offsets = self._text_offsets[delta.index].advance(delta.token_ids)
        columns = self._columns(delta.token_ids, delta.logprobs, offsets)
        lists: object
        if self._echoes(delta):  # An EncodedList is written as the same JSON as a list.
            echoed = self._echoed_columns(delta)
            lists = {name: echoed[name].extended(items) for name, items in columns.items()}
        else:
            lists = {name: list(items) for name, items in columns.items()}
        return cast(schemas.CompletionLogprobs, lists)

    def _columns(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs], offsets: Iterable[int]
    ) -> dict[str, Iterable[object]]:
        """Return the four parallel lists of OpenAI's completion `logprobs` object, as lazy iterables by key.

        `entries` has each token's log-probabilities, and `offsets` its character offset in the text. A
        prompt's first token has no entry, and gets null.
        """
        unpredicted = [None] * (len(token_ids) - len(entries))
        return {
            "tokens": map(self._token_text, token_ids),
            "token_logprobs": chain(unpredicted, (_finite(entry.logprob) for entry in entries)),
            "top_logprobs": chain(unpredicted, map(self._top_logprobs, entries)),
            "text_offset": offsets,
        }

    def _echoed_columns(self, delta: Delta) -> dict[str, EncodedList]:
        """Return the `logprobs` lists for the echoed prompt that `delta` continues, already encoded as JSON.

        The result is cached, so that all `n` choices of the prompt share the work.
        """
        number = delta.index // self._generation.request.n
        if number not in self._prompt_columns:
            token_ids = self._generation.choices[delta.index].prompt.token_ids
            tracker = _TextOffsets(Detokenizer(self._tokenizer), 0)
            offsets = tracker.advance(token_ids)
            # Offsets are aligned with the text's end, since the tokens may begin with a BOS that it lacks.
            shift = len(self._prompt_text(delta.index)) - tracker.offset
            columns = self._columns(token_ids, delta.prompt_logprobs, (max(at + shift, 0) for at in offsets))
            self._prompt_columns[number] = {name: EncodedList().extended(columns[name]) for name in columns}
        return self._prompt_columns[number]

    def _prompt_text(self, index: int) -> str:
        """Return the text of the prompt that the choice `index` continues. Token ids are decoded."""
        request = self._generation.request
        if (number := index // request.n) not in self._prompt_texts:
            source, token_ids = request.prompts[number], self._generation.choices[index].prompt.token_ids
            text = (
                well_formed(source.text)
                if isinstance(source, TextPrompt)
                else self._tokenizer.decode(token_ids)
            )
            self._prompt_texts[number] = text
        return self._prompt_texts[number]

    def _top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        """Return one position's `top_logprobs`: a map from token text to log-probability.

        The map has the most likely tokens, plus the token that actually occurs at the position.
        """
        pairs = [*zip(entry.top_token_ids, entry.top_logprobs, strict=True), (entry.token_id, entry.logprob)]
        return {self._token_text(token_id): _finite(logprob) for token_id, logprob in pairs}


class _TextOffsets:
    """Tracks the character offset at which each token of a text starts."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self.offset = offset

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        """Detokenize the next tokens of the text, and return each one's starting character offset."""
        offsets = []
        for token_id in token_ids:
            offsets.append(self.offset)
            self.offset += len(self._detokenizer.add(token_id))
        return offsets


def _finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB


def _tool_call(call: ToolCallDelta) -> schemas.ChatToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _tool_call_chunk(call: ToolCallDelta) -> schemas.ToolCallChunk:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function: schemas.FunctionCallChunk = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
