"""Turns the workers' tokens for one choice into deltas of text, reasoning and tool calls."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec

from daybreak.v1.inference_pb2 import TokenLogprobs, ToolCallDelta
from daybreak.v1.sequence_pb2 import Sampling, SequenceUpdate
from daybreak_core.chat.parsers.parser import OutputParser, ParsedDelta, ParserConfig
from daybreak_core.tokenizer.detokenizer import Detokenizer
from gateway.errors import WorkerError
from gateway.requests.constraints import Constraints
from gateway.requests.prompts import Prompt
from gateway.streaming.stops import NO_STOP_TOKENS, StopMatcher, StopTokens


class Delta(msgspec.Struct, gc=False):
    """Holds the new tokens, text, reasoning and tool calls that one worker update added to an output.

    GenerateResponse in inference.proto explains the fields. One is made for each token, so it is a struct
    that the garbage collector does not track.
    """

    index: int
    offset: int
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs]
    prompt_logprobs: Sequence[TokenLogprobs]
    finish_reason: str | None
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    stop_string: str | None = None


class TokenUsage(NamedTuple):
    """Counts a request's tokens. Usage in inference.proto explains the fields."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int


def split_by_choice(deltas: Iterable[Delta]) -> list[list[Delta]]:
    """Return the deltas of each choice that has any, in the order of the choices."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [by_choice[index] for index in sorted(by_choice)]


def merge_deltas(deltas: Sequence[Delta]) -> Delta:
    """Merge consecutive deltas of one choice into one delta, with one entry in `tool_calls` for each call."""
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        index=deltas[0].index,
        offset=deltas[0].offset,
        text="".join([delta.text for delta in deltas]),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        prompt_logprobs=deltas[0].prompt_logprobs,
        finish_reason=deltas[-1].finish_reason,
        reasoning="".join([delta.reasoning for delta in deltas]),
        tool_calls=_one_for_each_call(call for delta in deltas for call in delta.tool_calls),
        stop_string=deltas[-1].stop_string,
    )


def _one_for_each_call(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    calls = []
    for index, run in groupby(pieces, lambda piece: piece.index):
        first, *rest = run
        arguments = first.arguments + "".join(piece.arguments for piece in rest)
        calls.append(ToolCallDelta(index=index, id=first.id, name=first.name, arguments=arguments))
    return calls


class Choice:
    """Holds the state of one of a request's `n` outputs, and detokenizes and parses its tokens.

    The state lives in the gateway, so it survives the failure of a worker. A token that two workers report is
    added only once.
    """

    __slots__ = (
        "__weakref__", "_calls", "_detokenizer", "_end_token_ids", "_has_stops", "_min_tokens", "_parser",
        "_prompt_logprobs", "_stop_string", "_stop_tokens", "_stops", "cached_tokens", "constraints",
        "finish_reason", "index", "priority", "prompt", "reasoning_tokens", "sampling", "token_ids",
    )  # fmt: skip

    def __init__(
        self,
        prompt: Prompt,
        sampling: Sampling,
        priority: int,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        expected: ParserConfig | None = None,
        *,
        constraints: Constraints | None = None,
        stop_tokens: StopTokens = NO_STOP_TOKENS,
    ) -> None:
        """Create a choice with no tokens yet.

        `expected` says which reasoning and tool calls to parse out of the reply. Without it, the whole reply
        is plain text. The stop strings in `stops` are looked for only in the plain text, and not in reasoning
        or tool calls.
        """
        self.index = sampling.choice
        self.prompt = prompt
        self.sampling = sampling
        self.constraints = constraints or Constraints(sampling)
        self.priority = priority
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.cached_tokens: int | None = None
        self.reasoning_tokens = 0
        self._detokenizer = detokenizer
        self._parser = OutputParser(expected, detokenizer) if expected else None
        self._calls = 0
        self._stop_tokens = stop_tokens
        self._end_token_ids = self.constraints.stop_token_ids
        self._stops = StopMatcher(stops, self._stop_tokens.patterns)
        self._has_stops = bool(stops or self._stop_tokens.patterns)
        self._min_tokens = sampling.min_tokens
        self._stop_string: str | None = None  # Set if a stop token was given as a string.
        self._prompt_logprobs = prompt.logprobs

    @property
    def has_begun(self) -> bool:
        """Whether the choice has any token, or has ended without one."""
        return bool(self.token_ids or self.finish_reason)

    @property
    def lacks_prompt_logprobs(self) -> bool:
        """Whether prompt logprobs were asked for, and the workers have not yet reported them all."""
        wanted = len(self.prompt.token_ids) - 1 if self.sampling.HasField("prompt_logprobs") else 0
        return len(self._prompt_logprobs) < wanted

    def absorb(self, update: SequenceUpdate) -> Delta | None:
        """Apply a worker's update, and return the delta that it adds, or None if it has nothing new.

        Prompt logprobs from an update with no tokens are stored, and come with the choice's first delta.
        Tokens that the choice already has are skipped, and those after a stop condition are dropped. Raises
        WorkerError if the update leaves a gap in the tokens, or if the reply begins before all the requested
        prompt logprobs have come.
        """
        offset = len(self.token_ids)
        if offset == 0:
            self._absorb_prompt(update)
        if not update.token_ids and not update.finish_reason:
            return None
        # Skip the update's tokens that the choice already has. This drops the second copy of the first token,
        # which both the prefill worker and the decode worker report.
        num_already_absorbed = offset - update.offset
        if num_already_absorbed < 0 or (offset == 0 and self.lacks_prompt_logprobs):
            raise WorkerError("A worker left out part of the reply. See its log.")

        delta = Delta(self.index, offset, "", (), (), (), None)
        for token_id in update.token_ids[num_already_absorbed:]:
            self._add(token_id, delta)
            if self.finish_reason:
                break
        if num_already_absorbed <= len(update.token_ids):
            self.finish_reason = self.finish_reason or update.finish_reason or None
        if self.finish_reason:
            self._finish(delta)
        delta.token_ids = self.token_ids[offset:]
        if not delta.token_ids and not self.finish_reason:
            return None
        if logprobs := update.logprobs[num_already_absorbed : num_already_absorbed + len(delta.token_ids)]:
            # Copied, since any part of a parsed message keeps all of it in memory: a whole step's output.
            delta.logprobs = SequenceUpdate(logprobs=logprobs).logprobs[:]
        delta.prompt_logprobs = self._prompt_logprobs if offset == 0 else ()
        return delta

    def absorb_token(self, token_id: int) -> Delta:
        """Append one token to an unfinished choice that already has one, and return the new delta."""
        delta = Delta(self.index, len(self.token_ids), "", (token_id,), (), (), None)
        self._add(token_id, delta)
        if self.finish_reason:
            self._finish(delta)
        return delta

    def _absorb_prompt(self, update: SequenceUpdate) -> None:
        if self.cached_tokens is None and update.HasField("cached_tokens"):
            self.cached_tokens = update.cached_tokens
        # A retry reports prompt logprobs again from an earlier position, so skip those that the choice has.
        num_already_absorbed = len(self._prompt_logprobs) + 1 - update.prompt_logprobs_offset
        if num_already_absorbed >= 0:
            self._prompt_logprobs += update.prompt_logprobs[num_already_absorbed:]

    def _add(self, token_id: int, delta: Delta) -> None:
        self.token_ids.append(token_id)
        stop_tokens = self._stop_tokens
        if token_id in stop_tokens.ending and self._may_stop():
            self.finish_reason, self._stop_string = "stop", stop_tokens.ending[token_id]
            return
        placeholder = stop_tokens.placeholders.get(token_id, "")
        if token_id in self._end_token_ids:
            self.finish_reason = "stop"
            if not placeholder:  # With one, the end token may complete a longer stop string.
                return
        if parser := self._parser:
            was_reasoning = parser.is_reasoning
            self._add_pieces(parser.add(token_id, placeholder), delta)
            if was_reasoning or parser.is_reasoning:
                self.reasoning_tokens = len(self.token_ids)
            if parser.is_complete:
                self.finish_reason = "stop"
        else:
            self._add_text(self._detokenizer.add(token_id) + placeholder, delta)

    def _may_stop(self) -> bool:
        """Return whether one of the request's stop tokens would end the choice here."""
        if len(self.token_ids) <= self._min_tokens:
            return False
        return not (self._stop_tokens.calls_are_enforced and self._parser and self._parser.is_calling)

    def _finish(self, delta: Delta) -> None:
        if self._stops.found is None and self._parser:
            self._add_pieces(self._parser.finish(truncated=self.finish_reason == "length"), delta)
        elif self._stops.found is None:
            self._add_text(self._detokenizer.finish(), delta)
        delta.text += self._stops.release()
        if self._calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        else:
            delta.stop_string = self._stops.found or self._stop_string
        delta.finish_reason = self.finish_reason

    def _add_pieces(self, pieces: Sequence[ParsedDelta], delta: Delta) -> None:
        for kind, text in pieces:
            if self._stops.found is not None:
                return
            if kind == "reasoning":
                delta.reasoning += text
            elif kind == "text":
                self._add_text(text, delta)
            elif kind == "call":
                delta.text += self._stops.release()
                call = ToolCallDelta(index=self._calls, id=self._call_id(), name=text)
                delta.tool_calls = [*delta.tool_calls, call]
                self._calls += 1
            else:
                delta.tool_calls = delta.tool_calls or [ToolCallDelta(index=self._calls - 1)]
                delta.tool_calls[-1].arguments += text

    def _add_text(self, text: str, delta: Delta) -> None:
        if not self._has_stops:
            delta.text += text
        elif len(self.token_ids) <= self._min_tokens:
            delta.text += self._stops.skip(text)
        else:
            delta.text += self._stops.add(text)
            if self._stops.found is not None:
                self.finish_reason = "stop"

    def _call_id(self) -> str:
        """Return an id for the next tool call, derived from the prompt, the seed and the call's position.

        So a resumed stream repeats the same ids, while each turn of a chat gets different ones.
        """
        identity = f"{self.sampling.seed} {self.sampling.choice} {self._calls}"
        return "call_" + hashlib.sha256(self.prompt.digest() + identity.encode()).hexdigest()[:24]
