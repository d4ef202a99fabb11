"""Deltas in OpenAI's shapes: as chunks of a stream, or joined into one reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from daybreak.v1.inference_pb2 import TokenLogprobs
from families.detokenizer import Detokenizer
from families.spellings import well_formed
from gateway.choice import Delta
from gateway.core import Gateway
from gateway.generation import Generation
from gateway.request import Text
from gateway.rest.bodies import GenerationBody

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class ReplyFormat(ABC):
    id_prefix: str
    chunk_object: str
    reply_object: str

    def __init__(self, gateway: Gateway, generation: Generation, body: GenerationBody) -> None:
        self._gateway = gateway
        self._generation = generation
        self._tokenizer = gateway.tokenizer
        self._with_token_ids = body.return_token_ids
        self._with_logprobs = generation.request.logprobs is not None
        self._head = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object,
            "created": generation.created,
            "model": gateway.model.name,
            "seed": generation.seed,
        }

    def chunk(self, delta: Delta) -> Json:
        return {**self._head, "choices": [self._choice(delta, streamed=True)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def reply(self, deltas: Sequence[Delta]) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        choices = [self._choice(_joined(by_choice[index]), streamed=False) for index in sorted(by_choice)]
        return {**self._head, "object": self.reply_object, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> Json: ...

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

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _spelling(self, token_id: int) -> str:
        """Parts of characters are escaped, so that different tokens look different."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(ReplyFormat):
    id_prefix, chunk_object, reply_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def _content(self, delta: Delta, streamed: bool) -> Json:
        if delta.offset == 0:
            message = {"role": "assistant", "content": delta.text}
        else:
            message = {"content": delta.text} if delta.text else {}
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


class CompletionReply(ReplyFormat):
    id_prefix, chunk_object, reply_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, gateway: Gateway, generation: Generation, body: GenerationBody) -> None:
        super().__init__(gateway, generation, body)
        self._echo = body.echo
        self._cursors: dict[int, _Cursor] = {}

    def _content(self, delta: Delta, streamed: bool) -> Json:
        echoed_ids, echoed = self._echoed(delta.index) if self._echo and delta.offset == 0 else ((), "")
        if not self._with_logprobs:
            return {"text": echoed + delta.text}

        if delta.index not in self._cursors:  # A resumed stream begins in the middle of the text.
            start = len(self._echoed(delta.index)[1]) if self._echo and delta.offset else len(echoed)
            self._cursors[delta.index] = cursor = _Cursor(self._gateway.detokenizer(), start)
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


def _joined(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        offset=0,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        prompt_logprobs=deltas[0].prompt_logprobs,
        finish_reason=deltas[-1].finish_reason,
    )
