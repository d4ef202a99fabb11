"""The chat format of models that ship a Jinja template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from families.chat import Chat, ChatFormat, EncodedChat, ImagePart, Json, Message, ToolCall
from families.description import Model
from families.generation import named_tokens, read_optional
from families.kimi_chat import KimiFormat, uses_kimi_format
from families.spellings import any_of, well_formed
from families.tokenizer import Tokenizer
from mesh.errors import RequestError, SetupError

# Breaks up a control token's spelling on its way through the template. No well-formed text has it.
_BREAK = "\ud800"

# What templates are tried out on.
_SYSTEMS = [Message("system", (f"probe_system{index}",)) for index in range(3)]
_USER = Message("user", ("probe_question",))
_ANSWER = Message("assistant", ("probe_answer",))
# The name is no probe word, since some templates show the id in its place.
_CALL = Message("assistant", (), tool_calls=(ToolCall("lookup", '{"key": "probe_value"}', "call00001"),))
_RESULT = Message("tool", ("probe_result",), tool_call_id="call00001")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A.", "parameters": _SCHEMA}}


class _CallStyle(NamedTuple):
    parsed_arguments: bool
    # The `content` of a turn that only calls tools.
    no_content: str | None


# transformers' convention first. DeepSeek-V3 wants the last, which is OpenAI's.
_CALL_STYLES = [_CallStyle(parsed, content) for parsed in (True, False) for content in ("", None)]


def load_chat_format(model: Model, tokenizer: Tokenizer, override: Path | None = None) -> ChatFormat | None:
    """A template wins over a format that is built in. None if the model has neither."""
    path = override or model.folder / "chat_template.jinja"
    source: object
    if override or path.exists():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot read the chat template {path} ({error}). Give a UTF-8 file.") from error
    else:
        files = (read_optional(model, name) for name in ("chat_template.json", "tokenizer_config.json"))
        source = next((values["chat_template"] for values in files if values.get("chat_template")), None)
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
    if isinstance(source, str):
        return TemplateFormat(source, tokenizer, named_tokens(model))
    return (
        KimiFormat(tokenizer, model.architecture.image_token_id)
        if uses_kimi_format(model, tokenizer)
        else None
    )


class TemplateFormat:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        try:
            self._template = _environment().from_string(source, globals=dict(variables))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Give a sound one with --chat-template."
            ) from error
        self._tokenizer = tokenizer
        self._control = any_of(text for text in tokenizer.controls if len(text) > 1)
        self._has_developer = re.search("""["']developer["']""", source) is not None

        # Templates drop or refuse what they did not foresee, so try this one out.
        self._takes_strings = True
        self._takes_strings = self._shows(_USER)
        if not self._shows(_USER):
            raise SetupError(
                "The chat template does not show a user's message. Give one that does with --chat-template."
            )
        self._takes_system = self._shows(_SYSTEMS[0], _USER)
        self._takes_many_systems = self._shows(*_SYSTEMS[:2], _USER, _ANSWER, _SYSTEMS[2], _USER)
        self._shows_tools = self._shows(_USER, tools=[_TOOL])
        for style in _CALL_STYLES:
            self._call_style = style
            self._shows_calls = self._shows(_USER, _CALL)
            if self._shows_calls:
                break
        else:
            self._call_style = _CALL_STYLES[0]
        self._shows_calls_with_text = self._shows(_USER, replace(_CALL, parts=_ANSWER.parts))
        self._shows_results = self._shows(_USER, _CALL, _RESULT, only=_RESULT)
        # Many templates keep only the reasoning since the last question. That is the model's format.
        turns = ([_USER, replace(turn, reasoning="probe_reasoning")] for turn in (_ANSWER, _CALL))
        self._shows_reasoning = any("probe_reasoning" in self._try(Chat(t, thinking=True)) for t in turns)
        self._always_thinks = self._try(Chat([_USER], thinking=False)).rstrip().endswith("<think>")

    def encode(self, chat: Chat) -> EncodedChat:
        self._check(chat)
        chat = replace(chat, messages=self._with_known_roles(chat.messages))
        text = self._render(chat)
        if _BREAK not in text:
            return EncodedChat(self._tokenizer.encode(text), chat.images())
        token_ids = []
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                token_ids.append(self._tokenizer.controls[piece])
            else:
                token_ids += self._tokenizer.encode_plain(piece.replace(_BREAK, ""))
        return EncodedChat(token_ids, chat.images())

    def frame_image(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return token_ids  # The template has written whatever goes around them.

    def _check(self, chat: Chat) -> None:
        """Refuse what the template would silently leave out."""

        def refuse(what: str, param: str) -> NoReturn:
            raise RequestError(
                f"The model's chat template has no place for {what}. Leave that out, or serve the model "
                "with a --chat-template that has.",
                param=param,
                code="unsupported_parameter",
            )

        if chat.tools and not self._shows_tools:
            refuse("`tools`", "tools")
        if chat.thinking is False and self._always_thinks:
            refuse("a `reasoning_effort` of none", "reasoning_effort")
        for index, message in enumerate(chat.messages):
            place = f"messages[{index}]"
            if message.tool_calls and not self._shows_calls:
                refuse(f"`{place}.tool_calls`", f"{place}.tool_calls")
            if message.tool_calls and any(message.parts) and not self._shows_calls_with_text:
                refuse(f"`{place}.content` beside `tool_calls`", f"{place}.content")
            if message.reasoning and not self._shows_reasoning:
                refuse(f"`{place}.reasoning_content`", f"{place}.reasoning_content")
            if message.role == "tool" and not self._shows_results:
                refuse(f"`{place}`, a tool's result", place)

    def _render(self, chat: Chat) -> str:
        variables: dict[str, Any] = {"tools": self._inert_json(list(chat.tools)) or None, "documents": None}
        if chat.thinking is not None:  # Templates know it by either name.
            variables |= {"thinking": chat.thinking, "enable_thinking": chat.thinking}
        if chat.effort is not None:
            variables["reasoning_effort"] = self._inert(chat.effort)
        turns = [self._turn(message) for message in chat.messages]
        try:
            return self._template.render(
                variables, messages=turns, add_generation_prompt=chat.add_generation_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).replace(_BREAK, "")
            raise RequestError(
                f"The model's chat template refuses the messages: {reason}", param="messages"
            ) from error

    def _try(self, chat: Chat) -> str:
        try:
            return self._render(chat)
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
        parts = list(self._parts(message)) or [{"type": "text", "text": ""}]
        is_string = self._takes_strings and len(parts) == 1 and "text" in parts[0]
        turn: dict[str, Any] = {"role": message.role, "content": parts[0]["text"] if is_string else parts}
        if message.tool_calls:
            turn["tool_calls"] = self._inert_json([self._call(call) for call in message.tool_calls])
            turn["content"] = turn["content"] or self._call_style.no_content
        texts = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning or None),
        }
        return turn | {key: self._inert(value) for key, value in texts.items() if value is not None}

    def _call(self, call: ToolCall) -> Json:
        parsed = call.parsed_arguments() if self._call_style.parsed_arguments else None
        function = {"name": call.name, "arguments": call.arguments if parsed is None else parsed}
        return {**({} if call.id is None else {"id": call.id}), "type": "function", "function": function}

    def _parts(self, message: Message) -> Iterator[dict[str, str]]:
        # Neighbouring texts are joined first, since a spelling could straddle them.
        for is_image, run in groupby(filter(None, message.parts), lambda part: isinstance(part, ImagePart)):
            if is_image:
                yield from ({"type": "image"} for _ in run)
            else:
                yield {"type": "text", "text": self._inert("".join(map(str, run)))}

    def _inert(self, text: str) -> str:
        text, found = well_formed(text), 1
        while found:  # One spelling may overlap another.
            text, found = self._control.subn(lambda match: match[0][0] + _BREAK + match[0][1:], text)
        return text

    def _inert_json(self, value: object) -> object:
        if isinstance(value, dict):
            return {self._inert(key): self._inert_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert_json(item) for item in value]
        return self._inert(value) if isinstance(value, str) else value


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """A sandbox with the dialect that published templates are written for."""

    def refuse(reason: str) -> NoReturn:
        raise jinja2.TemplateError(reason)

    def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        text = json.dumps(value, ensure_ascii=False, indent=indent, **options)
        if ensure_ascii:  # The library would escape the breaks too, and they would reach the model.
            return re.sub(f"[^\0-~{_BREAK}]+", lambda match: json.dumps(match[0])[1:-1], text)
        return text

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
