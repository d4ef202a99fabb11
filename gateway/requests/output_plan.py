"""What a request asks of the shape of its reply: how to read it, and what workers must enforce."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from daybreak.v1.sequence_pb2 import Sampling, ThinkingBudget
from daybreak_core.chat.messages import Chat, ChatFormat
from daybreak_core.chat.parsers.grammar import Part, ReplyGrammar
from daybreak_core.chat.parsers.parser import Expected, Place
from daybreak_core.chat.parsers.scanner import Alphabet
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.tokenizer import Tokenizer
from gateway.admission.tenant_limiter import Visit
from gateway.requests.chat_rules import checked
from gateway.requests.grammars import Grammars, Question
from gateway.requests.prompts import Prompt
from gateway.requests.request import OutputFormat, PromptSource, Request
from gateway.streaming.stops import StopTokenFinder, StopTokens

# Enough of a prompt's end to hold a marker, even if it is spelt byte by byte.
_LAST_TOKENS = 48


@dataclass(frozen=True)
class ReplyPlan:
    # None if all of the reply is text.
    expected: Expected | None
    # Only `grammar` and `thinking_budget` are set.
    sampling: Sampling
    # The request's stop strings and `stop_token_ids`, as far as the gateway applies them.
    stops: Sequence[str]
    stop_tokens: StopTokens
    # The request's `stop_token_ids`, if workers may apply them. Workers cannot tell text from a tool call.
    worker_stop_token_ids: Sequence[int]
    # Whether the reply starts a new text, so that a SentencePiece token's leading space is no part of it.
    strips_space: bool


class ReplyPlanner:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat | None, grammars: Grammars) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self._calls = chat_format.calls if chat_format else None
        self._thinking = chat_format.thinking if chat_format else None
        self._alphabet = Alphabet(tokenizer.markers, repr((self._calls, self._thinking)))
        markers = {text: tokenizer.markers[text] for text in self._alphabet.spellings.values()}
        self._stop_finder = StopTokenFinder(tokenizer, markers)

    async def plan(self, request: Request, source: PromptSource, prompt: Prompt, visit: Visit) -> ReplyPlan:
        """`source` has been made into `prompt`, so it is sound."""
        output = request.output_format
        is_exact = output is not None and not output.kind.startswith("json")
        expected = Expected(self._alphabet, text_is_shaped=output is not None, keeps_space=is_exact)
        sampling, params = Sampling(), dict[str, str]()
        must_call = limits_names = False
        if isinstance(source, Chat):
            chat = checked(source)
            if output and chat.continue_final_message:
                _refuse(
                    f"`{output.param}` shapes a whole reply, and the chat has begun one. Leave one out.",
                    output.param,
                )
            expected = replace(expected, thinking=self._thinking, place=self._place(chat, prompt))
            # A template with no switch leaves the model free to think, so it is stopped at once.
            budget = 0 if chat.thinking is False else request.max_reasoning_tokens
            sampling = Sampling(thinking_budget=self._budget(budget, expected))
            if chat.tools and chat.tool_choice != "none":
                expected, params = self._with_tools(expected, chat)
                must_call, limits_names = chat.tool_choice == "required", bool(chat.allowed_tools)
        if output or expected.enforced or limits_names:
            for name in ("ignore_eos", "min_tokens"):
                if getattr(request, name):
                    _refuse(f"A schema or grammar decides where this reply ends. Leave `{name}` out.", name)

            def write() -> Question:
                text = _part(output) if output else None
                return Question(ReplyGrammar(expected, text, must_call=must_call, params=params))

            sampling.grammar = await self._grammars.compile(await visit.run(write), visit.compilations)
        is_plain = not expected.calls and not (
            expected.thinking and (expected.place != "after" or expected.thinking.after_answer)
        )
        # A stop would leave enforced output invalid, or keep the model from ever reaching it.
        has_free_text = not (output or must_call)
        stops = [well_formed(stop) for stop in request.stop] if has_free_text else []
        stop_token_ids = request.stop_token_ids if has_free_text else ()
        has_grammar = bool(sampling.grammar)
        starts_text = isinstance(source, Chat) and not source.continue_final_message
        return ReplyPlan(
            None if is_plain else expected,
            sampling,
            stops,
            self._stop_finder.find(
                stops, stop_token_ids if has_grammar else (), calls_are_enforced=has_grammar
            ),
            worker_stop_token_ids=() if has_grammar else stop_token_ids,
            strips_space=starts_text and not output and self._tokenizer.strips_first_space,
        )

    def _place(self, chat: Chat, prompt: Prompt) -> Place:
        if not self._thinking:
            return "after"
        end = self._tokenizer.decode(prompt.token_ids[-_LAST_TOKENS:]).rstrip()
        if end.endswith(self._thinking.start):
            return "inside"
        if chat.continue_final_message or end.endswith(self._thinking.ends):
            return "after"
        return "inside" if self._thinking.is_implicit else "before"

    def _with_tools(self, expected: Expected, chat: Chat) -> tuple[Expected, dict[str, str]]:
        if self._calls is None:
            raise RequestError(
                "Daybreak does not know how this model writes tool calls. Leave `tools` out, or name its "
                "format with --tool-call-parser.",
                param="tools",
                code="unsupported_parameter",
            )
        tools, enforced, params = {}, set(), {}
        allowed = None if chat.allowed_tools is None else set(chat.allowed_tools)
        for index, function in enumerate(tool["function"] for tool in chat.tools):
            if allowed is None or function["name"] in allowed:
                tools[name := function["name"]] = function.get("parameters", {})
                params[name] = f"tools[{index}].function.parameters"
                if chat.tool_choice == "required" or function.get("strict"):
                    enforced.add(name)
        calls, one_call = self._calls if tools else None, not chat.parallel_tool_calls
        return replace(expected, calls=calls, tools=tools, enforced=enforced, one_call=one_call), params

    def _budget(self, tokens: int | None, expected: Expected) -> ThinkingBudget | None:
        if tokens is None or not expected.thinking or expected.place == "after":
            return None
        return ThinkingBudget(
            tokens=tokens,
            start=expected.thinking.start.encode() if expected.place == "before" else b"",
            end_token_ids=self._tokenizer.encode(expected.thinking.ends[0]),
        )


def told_of_format(source: PromptSource, output: OutputFormat | None) -> PromptSource:
    """Some chat formats tell the model that JSON is wanted."""
    if not isinstance(source, Chat) or output is None or not output.kind.startswith("json"):
        return source
    schema = _part(output).value
    return replace(source, response_format="json_object" if output.kind == "json_object" else schema)


def _part(output: OutputFormat) -> Part:
    kind, value, param = output.kind, output.value, output.param
    if kind == "json_object":
        return Part("json_schema", {"type": "object"}, param)
    if kind == "json_schema":
        if not isinstance(value, dict | bool):
            _refuse(f"`{param}` has no schema. Give one, as a JSON object.", param)
        return Part(kind, {} if value is True else value, param)
    if kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
            _refuse(f"`{param}` is not valid. Give a list of at least one string.", param)
    elif not (isinstance(value, str) and value.strip()):
        _refuse(f"`{param}` is empty. Give a {kind}, or leave it out.", param)
    elif kind == "regex" and (len(value) - len(value.rstrip("\\"))) % 2:  # The library would drop it.
        _refuse(f"`{param}` ends in half an escape. Double the backslash, or leave it out.", param)
    return Part(kind, value, param)


def _refuse(reason: str, param: str) -> NoReturn:
    raise RequestError(reason, param=param)
