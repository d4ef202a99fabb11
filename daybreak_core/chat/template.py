"""The chat format of models that ship a Jinja template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from daybreak_core.architectures.description import Model
from daybreak_core.cancellation import raise_if_cancelled
from daybreak_core.chat import rewrites as chat_rewrites
from daybreak_core.chat.jinja_sandbox import BREAK, compile_template, strftime_at
from daybreak_core.chat.kimi import KimiFormat, uses_kimi_format
from daybreak_core.chat.messages import (
    Chat,
    ChatFormat,
    EncodedChat,
    ImagePart,
    Json,
    Message,
    TextCheck,
    ToolCall,
)
from daybreak_core.chat.parsers import detection as reply_detection
from daybreak_core.chat.parsers.formats import CALL_FORMATS, CallFormat, ThinkingFormat
from daybreak_core.chat.template_files import find_templates
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.special_tokens import any_of
from daybreak_core.tokenizer.tokenizer import Tokenizer

# Marks where a message that is to be continued ends.
_CUT = "\ud801"
# What a request's own variables may not replace.
_OURS = ("messages", "tools", "add_generation_prompt", "strftime_now")
# For a model that has no format of its own.
_DEFAULT_CALLS = CALL_FORMATS["hermes"]
_EXAMPLE = ToolCall("tool_name", '{"parameter": "value"}')

# What templates are tried out on.
_SYSTEMS = [Message("system", (f"probe_system{index}",)) for index in range(3)]
_USER = Message("user", ("probe_question",))
_ANSWER = Message("assistant", ("probe_answer",))
# The name is no probe word, since some templates show the id in its place.
_CALL = Message("assistant", (), tool_calls=(ToolCall("lookup", '{"key": "probe_value"}', "call00001"),))
_BROKEN_CALL = Message("assistant", (), tool_calls=(ToolCall("lookup", '{"key": "probe_value', "call00001"),))
_RESULT = Message("tool", ("probe_result",), tool_call_id="call00001")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A.", "parameters": _SCHEMA}}


class _CallStyle(NamedTuple):
    parsed_arguments: bool
    # The `content` of a turn that only calls tools.
    no_content: str | None


# transformers' convention first. DeepSeek-V3 wants the last, which is OpenAI's.
_CALL_STYLES = [_CallStyle(parsed, content) for parsed in (True, False) for content in ("", None)]


def load_chat_format(
    model: Model, tokenizer: Tokenizer, override: Path | None = None, calls: CallFormat | None = None
) -> ChatFormat | None:
    """Return the model's chat format, or None if it has none. A template wins over a built-in format."""
    default, tool_use = find_templates(model, override)
    variables = tokenizer.named_tokens
    if tool_use is not None:
        with_tools = TemplateFormat(tool_use, tokenizer, variables, calls, is_for_tools=True)
        plain = None if default is None else TemplateFormat(default, tokenizer, variables, with_tools.calls)
        return TemplatePair(plain, with_tools)
    if default is not None:
        return TemplateFormat(default, tokenizer, variables, calls)
    if not uses_kimi_format(model, tokenizer):
        return None
    if calls not in (None, KimiFormat.calls):
        raise SetupError("This model's calls have the format kimi_k3. Leave --tool-call-parser out.")
    return KimiFormat(tokenizer, model.architecture.image_token_id)


class TemplatePair:
    """The chat format of a model with a `tool_use` template, which renders the chats that have tools."""

    def __init__(self, default: "TemplateFormat | None", tool_use: "TemplateFormat") -> None:
        self._default, self._tool_use = default, tool_use
        self.calls = tool_use.calls
        self.thinking = (default and default.thinking) or tool_use.thinking

    @property
    def thinking(self) -> ThinkingFormat | None:
        return self._tool_use.thinking

    @thinking.setter
    def thinking(self, form: ThinkingFormat | None) -> None:
        for template in filter(None, (self._default, self._tool_use)):
            template.thinking = form

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        if self._default and (not chat.tools or chat.tool_choice == "none"):
            return self._default.encode(chat, check_text)
        if not chat.tools:
            raise RequestError(
                "This model has only a `tool_use` chat template, and the chat has no tools. Send `tools`, "
                "or serve the model with --chat-template.",
                param="tools",
            )
        return self._tool_use.encode(chat, check_text)

    def frame_image(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return self._tool_use.frame_image(token_ids, size)


class TemplateFormat:
    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, str],
        calls: CallFormat | None = None,
        *,
        is_for_tools: bool = False,
    ) -> None:
        """Without `calls`, the format of tool calls is detected from the template.

        `is_for_tools` marks a `tool_use` template, which may fail on a chat that has no tools.
        """
        self._template = compile_template(source, variables)
        self._tokenizer = tokenizer
        self._control = any_of(text for text in tokenizer.markers if len(text) > 1)
        self._has_developer = re.search("""["']developer["']""", source) is not None

        # Templates drop or refuse what they did not foresee, so try this one out.
        self.calls: CallFormat | None = None
        self._writes_calls = self._writes_calls_with_text = self._needs_object_arguments = False
        # A template that is given with --chat-template may need tools too, without being named so.
        for self._needs_tools, self._takes_strings in product((is_for_tools, True), (True, False)):
            if self._shows(_USER):
                break
        if not self._shows(_USER):
            raise SetupError(
                "The chat template does not show a user's message. Give one that does with --chat-template."
            )
        self._takes_system = self._shows(_SYSTEMS[0], _USER)
        self._takes_many_systems = self._shows(*_SYSTEMS[:2], _USER, _ANSWER, _SYSTEMS[2], _USER)
        self._shows_tools = self._shows(_USER, tools=[_TOOL])
        self._takes_tools = bool(self._try(Chat([_USER], tools=[_TOOL])))
        self._try_calls(source, calls)
        thought = self._try(Chat([_USER, reply_detection.THINKING_TURN], False, thinking=True))
        self.thinking = reply_detection.detect_thinking(source, thought, tokenizer)
        self._shows_results = self._shows(_USER, _CALL, _RESULT, only=_RESULT)
        self._shows_result_images = self._image_marks([_USER]) <= self._image_marks([_USER, _CALL, _RESULT])

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        self._check(chat)
        chat = self._rewritten(chat)
        text = self._render(chat)
        if chat.continue_final_message:
            text, found, _ = text.rpartition(_CUT)
            if not found:
                raise RequestError(
                    "The chat template does not show the last message. Leave `continue_final_message` out.",
                    param="continue_final_message",
                )
        if check_text:
            check_text(text.replace(BREAK, ""))
        if BREAK not in text:
            return EncodedChat(self._tokenizer.encode(text), chat.images())
        pieces = [piece.replace(BREAK, "") for piece in self._control.split(text)]
        return EncodedChat(self._tokenizer.encode_pieces(pieces), chat.images())

    def frame_image(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return token_ids  # The template has written whatever goes around them.

    def _try_calls(self, source: str, calls: CallFormat | None) -> None:
        """Learn how the template takes earlier calls, and which must be written for it."""
        shows_calls = False
        for style in (*_CALL_STYLES, _CALL_STYLES[0]):
            self._call_style = style
            if shows_calls := self._shows(_USER, _CALL):
                break
        turns = reply_detection.CALLING_TURNS
        renderings = [self._try(Chat([_USER, turn], False, tools=[_TOOL])) for turn in turns]
        self.calls = calls or reply_detection.detect_calls(source, renderings, self._tokenizer)
        if not (self.calls or shows_calls or self._shows_tools):
            self.calls = _DEFAULT_CALLS
        self._writes_calls_with_text = not self._shows(_USER, replace(_CALL, parts=_ANSWER.parts))
        loses_broken_arguments = shows_calls and not self._shows(_USER, _BROKEN_CALL)
        self._needs_object_arguments = loses_broken_arguments or bool(self.calls and self.calls.tags)
        self._writes_calls = not shows_calls

    def _image_marks(self, messages: Sequence[Message]) -> set[str]:
        """The control tokens that an image in the last message adds."""
        pictured = replace(messages[-1], parts=(*messages[-1].parts, ImagePart(b"")))
        without, with_image = (self._try(Chat([*messages[:-1], last])) for last in (messages[-1], pictured))
        return set(self._control.findall(with_image)) - set(self._control.findall(without))

    def _check(self, chat: Chat) -> None:
        for name in chat.template_kwargs:
            if name in _OURS or name in self._template.globals:
                raise RequestError(
                    f"`chat_template_kwargs` has `{name}`, which the server sets. Leave it out.",
                    param="chat_template_kwargs",
                )

    def _rewritten(self, chat: Chat) -> Chat:
        """So that the template leaves nothing out, but for earlier thinking, which is its to drop."""
        messages, tools = chat.messages, () if chat.tool_choice == "none" else chat.tools
        if tools and not self._shows_tools:
            messages = chat_rewrites.with_tools_described(messages, tools, self._written([_EXAMPLE]))
        if self.calls and self.calls.call_id:
            messages = list(chat_rewrites.with_call_ids(messages, self.calls.call_id))
        if not self._shows_results:
            messages = list(chat_rewrites.with_results_as_questions(messages))
        elif not self._shows_result_images:
            messages = list(chat_rewrites.with_images_after_results(messages))
        if self.thinking:
            messages = list(chat_rewrites.with_thinking_marked(messages, self.thinking))
        if chat.continue_final_message:
            last = replace(messages[-1], parts=(*messages[-1].parts, chat_rewrites.Markup(_CUT)))
            messages = [*messages[:-1], last]
        return replace(
            chat, messages=self._with_known_roles(messages), tools=tools if self._takes_tools else ()
        )

    def _render(self, chat: Chat) -> str:
        tools = self._inert_json(list(chat.tools)) or ([] if self._needs_tools else None)
        variables: dict[str, Any] = {"tools": tools, "documents": None}
        if chat.thinking is not None:  # Templates know it by either name.
            variables |= {"thinking": chat.thinking, "enable_thinking": chat.thinking}
        if chat.effort is not None:
            variables["reasoning_effort"] = self._inert(chat.effort)
        variables |= {name: self._inert_json(value) for name, value in chat.template_kwargs.items()}
        variables["strftime_now"] = strftime_at(chat.created)
        turns = [self._turn(message) for message in chat.messages]
        try:
            pieces = []
            for piece in self._template.generate(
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

    def _try(self, chat: Chat) -> str:
        """Render a probe. The result is empty if the template refuses it."""
        try:
            return self._render(replace(chat, tools=[_TOOL]) if self._needs_tools else chat)
        except RequestError:
            return ""

    def _shows(self, *messages: Message, tools: Sequence[Json] = (), only: Message | None = None) -> bool:
        """Whether the probe words in a chat, or those in `only`, reach the prompt."""
        chat = Chat(messages, tools=tools)
        rendered = self._try(chat)
        return all(word in rendered for word in re.findall(r"probe_\w+", repr(only or chat)))

    def _with_known_roles(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Move system text to where the template will show it."""
        if not self._has_developer:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        systems = [message for message in messages if message.role == "system"]
        if self._takes_many_systems or not systems:
            return messages
        others = [message for message in messages if message.role != "system"]
        parts = tuple(part for message in systems for part in ("\n\n", *message.parts))[1:]
        if self._takes_system:
            return [Message("system", parts), *others]
        if others and others[0].role == "user":
            return [replace(others[0], parts=(*parts, "\n\n", *others[0].parts)), *others[1:]]
        return [Message("user", parts), *others]

    def _turn(self, message: Message) -> dict[str, Any]:
        raise_if_cancelled()
        if message.tool_calls and (
            self._writes_calls_with_text if any(message.parts) else self._writes_calls
        ):
            written = chat_rewrites.Markup(self._written(message.tool_calls))
            message = replace(message, parts=(*message.parts, written), tool_calls=())
        parts = list(self._parts(message)) or [{"type": "text", "text": ""}]
        is_string = self._takes_strings and len(parts) == 1 and "text" in parts[0]
        turn: dict[str, Any] = {"role": message.role, "content": parts[0]["text"] if is_string else parts}
        if message.tool_calls:
            turn["tool_calls"] = self._inert_json([self._call(call) for call in message.tool_calls])
            turn["content"] = turn["content"] or self._call_style.no_content
        texts = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning or None),
        }
        return turn | {key: self._inert(value) for key, value in texts.items() if value is not None}

    def _call(self, call: ToolCall) -> Json:
        parsed = call.parsed_arguments() if self._call_style.parsed_arguments else None
        if self._call_style.parsed_arguments and self._needs_object_arguments:
            parsed = _values(call)
        function = {"name": call.name, "arguments": call.arguments if parsed is None else parsed}
        return {**({} if call.id is None else {"id": call.id}), "type": "function", "function": function}

    def _written(self, calls: Sequence[ToolCall]) -> str:
        inert = [
            (
                self._inert(call.name),
                self._inert(call.arguments.strip() or "{}"),
                self._inert_json(_values(call)),
            )
            for call in calls
        ]
        return (self.calls or _DEFAULT_CALLS).write(inert)

    def _parts(self, message: Message) -> Iterator[dict[str, str]]:
        # Neighbouring texts are joined first, since a spelling could straddle them.
        for is_image, run in groupby(filter(None, message.parts), lambda part: isinstance(part, ImagePart)):
            if is_image:
                yield from ({"type": "image"} for _ in run)
            else:
                runs = groupby(run, lambda part: isinstance(part, chat_rewrites.Markup))
                texts = ((is_ours, "".join(map(str, parts))) for is_ours, parts in runs)
                yield {"type": "text", "text": "".join(t if ours else self._inert(t) for ours, t in texts)}

    def _inert(self, text: str) -> str:
        text, found = well_formed(text), 1
        while found:  # One spelling may overlap another.
            text, found = self._control.subn(lambda match: match[0][0] + BREAK + match[0][1:], text)
        return text

    def _inert_json(self, value: object) -> Any:
        if isinstance(value, dict):
            raise_if_cancelled()
            return {self._inert(key): self._inert_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert_json(item) for item in value]
        return self._inert(value) if isinstance(value, str) else value


def _values(call: ToolCall) -> Json:
    """Arguments that are no JSON object are shown as one argument."""
    parsed = call.parsed_arguments()
    return {"arguments": call.arguments} if parsed is None else parsed
