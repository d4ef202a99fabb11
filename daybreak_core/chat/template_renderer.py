"""Passes a chat to a Jinja chat template in the form that the template expects, and escapes clients' text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat.jinja_sandbox import BREAK, compile_template, strftime_at
from daybreak_core.chat.messages import Chat, ImagePart, Json, Message, ToolCall
from daybreak_core.chat.parsers.formats import TOOL_CALL_FORMATS, ToolCallFormat
from daybreak_core.chat.rewrites import Markup
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.special_tokens import longest_match_pattern
from daybreak_core.tokenizer.tokenizer import Tokenizer

# The tool-call format for a model that has none of its own.
DEFAULT_TOOL_CALL_FORMAT = TOOL_CALL_FORMATS["hermes"]


class ToolCallStyle(NamedTuple):
    """Describes how a template expects an assistant message with tool calls to be passed."""

    # Whether arguments are passed as a dict, and not as JSON text.
    parsed_arguments: bool
    # The `content` of a message that has tool calls and no text.
    no_content: str | None


# The first is transformers' convention, and the last is OpenAI's, which DeepSeek-V3 needs.
TOOL_CALL_STYLES = [ToolCallStyle(parsed, content) for parsed in (True, False) for content in ("", None)]


class TemplateRenderer:
    """Renders chats to text with one chat template.

    Templates differ in how they want messages passed, so `probe_template` sets this object's attributes to
    suit the template. Each special-token string in a client's text is split by the escape character BREAK, so
    that the caller can tokenize the string as plain text.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        self.template = compile_template(source, variables)
        self.marker_pattern = longest_match_pattern(text for text in tokenizer.markers if len(text) > 1)
        self.needs_tools = False  # `tools` must be a list, even if it is empty.
        self.takes_strings = True  # A text-only `content` is passed as a string, not as a list of parts.
        self.tool_call_format: ToolCallFormat | None = None
        self.call_style = TOOL_CALL_STYLES[0]
        self.needs_object_arguments = False  # Arguments must be a dict, even if they are invalid JSON.
        # The template would drop tool calls, so they are written into `content`. The two flags are for
        # messages without text and with it.
        self.writes_calls = self.writes_calls_with_text = False

    def render(self, chat: Chat) -> str:
        """Return the prompt's text, or raise a RequestError if the template refuses the chat.

        Special-token strings in the client's text come back with the escape character BREAK inside. The
        caller must remove it, and tokenize those strings as plain text.
        """
        tools = self._escape_json(list(chat.tools)) or ([] if self.needs_tools else None)
        variables: dict[str, Any] = {"tools": tools, "documents": None}
        if chat.enable_reasoning is not None:  # Templates use either name for this switch.
            variables |= {"thinking": chat.enable_reasoning, "enable_thinking": chat.enable_reasoning}
        if chat.reasoning_effort is not None:
            variables["reasoning_effort"] = self._escape(chat.reasoning_effort)
        variables |= {name: self._escape_json(value) for name, value in chat.template_kwargs.items()}
        variables["strftime_now"] = strftime_at(chat.created)
        turns = [self._message_dict(message) for message in chat.messages]
        try:
            pieces = []
            for piece in self.template.generate(
                variables, messages=turns, add_generation_prompt=chat.add_generation_prompt
            ):
                raise_if_cancelled()
                pieces.append(piece)
            return "".join(pieces)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = well_formed(str(error).replace(BREAK, ""))[:300]
            raise RequestError(
                f"The model's chat template refuses the messages: {reason}", param="messages"
            ) from error

    def _message_dict(self, message: Message) -> dict[str, Any]:
        """Return a message as the dict that the template receives, with the client's text escaped.

        Tool calls that the template would drop are written into `content` as text.
        """
        raise_if_cancelled()
        if message.tool_calls and (self.writes_calls_with_text if any(message.parts) else self.writes_calls):
            written = Markup(self.write_tool_calls(message.tool_calls))
            message = replace(message, parts=(*message.parts, written), tool_calls=())
        parts = list(self._parts(message)) or [{"type": "text", "text": ""}]
        is_string = self.takes_strings and len(parts) == 1 and "text" in parts[0]
        turn: dict[str, Any] = {"role": message.role, "content": parts[0]["text"] if is_string else parts}
        if message.tool_calls:
            turn["tool_calls"] = self._escape_json(
                [self._tool_call_dict(call) for call in message.tool_calls]
            )
            turn["content"] = turn["content"] or self.call_style.no_content
        texts = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning or None),
        }
        return turn | {key: self._escape(value) for key, value in texts.items() if value is not None}

    def _tool_call_dict(self, call: ToolCall) -> Json:
        parsed = call.parsed_arguments() if self.call_style.parsed_arguments else None
        if self.call_style.parsed_arguments and self.needs_object_arguments:
            parsed = _argument_dict(call)
        function = {"name": call.name, "arguments": call.arguments if parsed is None else parsed}
        return {**({} if call.id is None else {"id": call.id}), "type": "function", "function": function}

    def write_tool_calls(self, calls: Sequence[ToolCall]) -> str:
        """Return tool calls as text in the model's format, for a template that would not render them."""
        escaped = [
            (
                self._escape(call.name),
                self._escape(call.arguments.strip() or "{}"),
                self._escape_json(_argument_dict(call)),
            )
            for call in calls
        ]
        return (self.tool_call_format or DEFAULT_TOOL_CALL_FORMAT).write(escaped)

    def _parts(self, message: Message) -> Iterator[dict[str, str]]:
        # Adjacent texts are joined before escaping, since a special-token string could straddle them.
        for is_image, run in groupby(filter(None, message.parts), lambda part: isinstance(part, ImagePart)):
            if is_image:
                yield from ({"type": "image"} for _ in run)
            else:
                runs = groupby(run, lambda part: isinstance(part, Markup))
                texts = ((is_ours, "".join(map(str, parts))) for is_ours, parts in runs)
                yield {"type": "text", "text": "".join(t if ours else self._escape(t) for ours, t in texts)}

    def _escape(self, text: str) -> str:
        """Escape special-token strings in a client's text, so that they will be tokenized as plain text.

        The escape character BREAK is inserted into each such string, and the caller of `render` removes it.
        """
        text, found = well_formed(text), 1
        while found:  # One special-token string may overlap another.
            text, found = self.marker_pattern.subn(lambda match: match[0][0] + BREAK + match[0][1:], text)
        return text

    def _escape_json(self, value: object) -> Any:
        if isinstance(value, dict):
            raise_if_cancelled()
            return {self._escape(key): self._escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_json(item) for item in value]
        return self._escape(value) if isinstance(value, str) else value


def _argument_dict(call: ToolCall) -> Json:
    """Return a call's arguments as a dict. Text that is not a JSON object gives `{"arguments": text}`."""
    parsed = call.parsed_arguments()
    return {"arguments": call.arguments} if parsed is None else parsed
