"""Decides how a request's output is parsed and constrained: reasoning, tool calls, grammar and stops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from daybreak.v1.sequence_pb2 import ReasoningBudget, Sampling
from daybreak_core.chat.messages import Chat, ChatFormat
from daybreak_core.chat.parsers.grammar import OutputConstraint, OutputGrammar
from daybreak_core.chat.parsers.parser import ParserConfig, ReasoningState
from daybreak_core.chat.parsers.scanner import MarkerMap
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.tokenizer import Tokenizer
from gateway.admission.tenant_limiter import TenantPermit
from gateway.requests.chat_rules import validate_chat
from gateway.requests.grammars import CompileRequest, GrammarCompiler
from gateway.requests.prompts import Prompt
from gateway.requests.request import GenerationRequest, OutputFormat, PromptSource
from gateway.streaming.stops import NO_STOP_TOKENS, StopTokenFinder, StopTokens

# How many of a prompt's last tokens are searched for a reasoning marker. This is enough for a marker that is
# tokenized byte by byte.
_PROMPT_TAIL_TOKENS = 48


@dataclass(frozen=True)
class OutputPlan:
    """Holds how one request's output is handled: reasoning and tool-call parsing, grammar, and stops.

    The gateway applies the parser and the stop strings. Workers enforce the grammar and reasoning budget.
    Workers apply the request's stop token ids too, unless there is a grammar.
    """

    # The set-up of the reasoning and tool-call parser. None if the whole output is plain text.
    expected: ParserConfig | None
    # The workers' settings. Only the grammar and the reasoning budget are set.
    sampling: Sampling
    # The stop strings and stop tokens that the gateway applies.
    stops: Sequence[str]
    stop_tokens: StopTokens
    # The stop tokens that the workers apply. Empty with a grammar, since workers cannot tell text from a
    # call.
    worker_stop_token_ids: Sequence[int]
    # Whether to drop the leading space of the first SentencePiece token, because the reply starts a new text.
    strips_space: bool


_PLAIN_TEXT = OutputPlan(None, Sampling(), (), NO_STOP_TOKENS, (), strips_space=False)


class OutputPlanner:
    """Decides how each request's output is parsed and constrained, given one model's chat format."""

    def __init__(
        self, tokenizer: Tokenizer, chat_format: ChatFormat | None, grammars: GrammarCompiler
    ) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self._call_format = chat_format.tool_call_format if chat_format else None
        self._reasoning = chat_format.reasoning_format if chat_format else None
        self._marker_map = MarkerMap(tokenizer.markers, repr((self._call_format, self._reasoning)))
        markers = {text: tokenizer.markers[text] for text in self._marker_map.strings.values()}
        self._stop_finder = StopTokenFinder(tokenizer, markers)

    async def plan(
        self, request: GenerationRequest, source: PromptSource, prompt: Prompt, permit: TenantPermit
    ) -> OutputPlan:
        """Return a request's output parser settings, grammar and stop conditions.

        Compiles the grammar, if there is one. The request's stop strings and stop token ids are dropped if it
        asks for structured output or requires a tool call. `source` is the client's chat or text, and
        `prompt` is its tokenized form, so `source` is known to be valid. `permit` limits the tenant's threads
        and compilations. Raises RequestError if the request's options conflict, or if its grammar does not
        compile.
        """
        output = request.output_format
        if not (output or request.stop or request.stop_token_ids or isinstance(source, Chat)):
            return _PLAIN_TEXT
        is_exact = output is not None and not output.kind.startswith("json")
        expected = ParserConfig(
            self._marker_map, has_structured_output=output is not None, keeps_space=is_exact
        )
        sampling, params = Sampling(), dict[str, str]()
        must_call = limits_names = False
        if isinstance(source, Chat):
            chat = validate_chat(source)
            if output and chat.continue_final_message:
                _reject(
                    f"`{output.param}` shapes a whole reply, and the chat has begun one. Leave one out.",
                    output.param,
                )
            expected = replace(
                expected,
                reasoning_format=self._reasoning,
                reasoning_state=self._reasoning_state(chat, prompt),
            )
            # Some templates cannot turn reasoning off, so a budget of 0 ends it as soon as it starts.
            budget = 0 if chat.enable_reasoning is False else request.max_reasoning_tokens
            sampling = Sampling(reasoning_budget=self._reasoning_budget(budget, expected))
            if chat.tools and chat.tool_choice != "none":
                expected, params = self._with_tools(expected, chat)
                must_call, limits_names = chat.tool_choice == "required", bool(chat.allowed_tools)
        if output or expected.enforced_tools or limits_names:
            for name in ("ignore_eos", "min_tokens"):
                if getattr(request, name):
                    _reject(f"A schema or grammar decides where this reply ends. Leave `{name}` out.", name)

            def write() -> CompileRequest:
                text = _grammar_part(output) if output else None
                return CompileRequest(OutputGrammar(expected, text, must_call=must_call, params=params))

            sampling.grammar = await self._grammars.compile(await permit.run(write), permit.compilations)
        is_plain = not expected.tool_call_format and not (
            expected.reasoning_format
            and (expected.reasoning_state != "after" or expected.reasoning_format.after_answer)
        )
        # Stops are ignored for enforced output: one could leave it invalid, or end the reply before it.
        has_free_text = not (output or must_call)
        stops = [well_formed(stop) for stop in request.stop] if has_free_text else []
        stop_token_ids = request.stop_token_ids if has_free_text else ()
        has_grammar = bool(sampling.grammar)
        starts_text = isinstance(source, Chat) and not source.continue_final_message
        return OutputPlan(
            None if is_plain else expected,
            sampling,
            stops,
            self._stop_finder.find(
                stops, stop_token_ids if has_grammar else (), calls_are_enforced=has_grammar
            ),
            worker_stop_token_ids=() if has_grammar else stop_token_ids,
            strips_space=starts_text and not output and self._tokenizer.strips_first_space,
        )

    def _reasoning_state(self, chat: Chat, prompt: Prompt) -> ReasoningState:
        """Return whether the prompt ends before, inside or after the model's reasoning section.

        Returns "after" for a model that does not reason.
        """
        if not self._reasoning:
            return "after"
        end = self._tokenizer.decode(prompt.token_ids[-_PROMPT_TAIL_TOKENS:]).rstrip()
        if end.endswith(self._reasoning.start):
            return "inside"
        if chat.continue_final_message or end.endswith(self._reasoning.ends):
            return "after"
        return "inside" if self._reasoning.is_implicit else "before"

    def _with_tools(self, expected: ParserConfig, chat: Chat) -> tuple[ParserConfig, dict[str, str]]:
        """Return a copy of the parser settings `expected`, set up for the tools that the chat may call.

        The second result maps each tool's name to the path of its schema in the request, for error messages.
        Raises RequestError if the model's tool-call format is unknown.
        """
        if self._call_format is None:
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
        calls, one_call = self._call_format if tools else None, not chat.parallel_tool_calls
        return replace(
            expected, tool_call_format=calls, tools=tools, enforced_tools=enforced, one_call=one_call
        ), params

    def _reasoning_budget(self, tokens: int | None, expected: ParserConfig) -> ReasoningBudget | None:
        """Return the `ReasoningBudget` that makes workers end the model's reasoning after `tokens` tokens.

        Returns None if `tokens` is None, or if the parser settings `expected` say that no reasoning will
        follow.
        """
        if tokens is None or not expected.reasoning_format or expected.reasoning_state == "after":
            return None
        return ReasoningBudget(
            tokens=tokens,
            start=expected.reasoning_format.start.encode() if expected.reasoning_state == "before" else b"",
            end_token_ids=self._tokenizer.encode(expected.reasoning_format.ends[0]),
        )


def with_response_format(source: PromptSource, output: OutputFormat | None) -> PromptSource:
    """Return a chat with the requested JSON format attached, for chat templates that show it to the model.

    Any other prompt, or a chat that asks for no JSON, is returned unchanged.
    """
    if not isinstance(source, Chat) or output is None or not output.kind.startswith("json"):
        return source
    schema = _grammar_part(output).value
    return replace(source, response_format="json_object" if output.kind == "json_object" else schema)


def _grammar_part(output: OutputFormat) -> OutputConstraint:
    """Validate a structured output format, and return it as the constraint on the reply's answer text.

    The constraint becomes one subgrammar of the whole reply's grammar, beside reasoning and tool calls.
    """
    kind, value, param = output.kind, output.value, output.param
    if kind == "json_object":
        return OutputConstraint("json_schema", {"type": "object"}, param)
    if kind == "json_schema":
        if not isinstance(value, dict | bool):
            _reject(f"`{param}` has no schema. Give one, as a JSON object.", param)
        return OutputConstraint(kind, {} if value is True else value, param)
    if kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
            _reject(f"`{param}` is not valid. Give a list of at least one string.", param)
    elif not (isinstance(value, str) and value.strip()):
        _reject(f"`{param}` is empty. Give a {kind}, or leave it out.", param)
    elif kind == "regex" and (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it.
        _reject(f"`{param}` ends in half an escape. Double the backslash, or leave it out.", param)
    return OutputConstraint(kind, value, param)


def _reject(reason: str, param: str) -> NoReturn:
    raise RequestError(reason, param=param)
