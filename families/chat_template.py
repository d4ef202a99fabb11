"""The chat format of models that ship a Jinja template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from families import chat_rewrites
from families.chat import Chat, ChatFormat, EncodedChat, ImagePart, Json, Message, ToolCall
from families.description import Model
from families.generation import named_tokens, read_optional
from families.kimi_chat import KimiFormat, uses_kimi_format
from families.reply_formats import CALL_FORMATS, CallFormat, detect_calls, detect_thinking
from families.spellings import any_of, well_formed
from families.tokenizer import Tokenizer
from mesh.errors import RequestError, SetupError

# Breaks up a control token's spelling on its way through the template. No well-formed text has it.
_BREAK = "\ud800"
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
        return TemplateFormat(source, tokenizer, named_tokens(model), calls)
    if not uses_kimi_format(model, tokenizer):
        return None
    if calls not in (None, KimiFormat.calls):
        raise SetupError("This model's calls have the format kimi_k3. Leave --tool-call-parser out.")
    return KimiFormat(tokenizer, model.architecture.image_token_id)


class TemplateFormat:
    def __init__(
        self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str], calls: CallFormat | None = None
    ) -> None:
        """Without `calls`, the format of calls is told from the template."""
        try:
            self._template = _environment().from_string(source, globals=dict(variables))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Give a sound one with --chat-template."
            ) from error
        self._tokenizer = tokenizer
        self._control = any_of(text for text in tokenizer.markers if len(text) > 1)
        self._has_developer = re.search("""["']developer["']""", source) is not None

        # Templates drop or refuse what they did not foresee, so try this one out.
        self.calls: CallFormat | None = None
        self.thinking = detect_thinking(source)
        self._writes_calls = self._writes_calls_with_text = False
        self._takes_strings = True
        self._takes_strings = self._shows(_USER)
        if not self._shows(_USER):
            raise SetupError(
                "The chat template does not show a user's message. Give one that does with --chat-template."
            )
        self._takes_system = self._shows(_SYSTEMS[0], _USER)
        self._takes_many_systems = self._shows(*_SYSTEMS[:2], _USER, _ANSWER, _SYSTEMS[2], _USER)
        self._shows_tools = self._shows(_USER, tools=[_TOOL])
        self._try_calls(source, calls)
        self._shows_results = self._shows(_USER, _CALL, _RESULT, only=_RESULT)
        self._shows_result_images = self._image_marks([_USER]) <= self._image_marks([_USER, _CALL, _RESULT])

    def encode(self, chat: Chat) -> EncodedChat:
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
        if _BREAK not in text:
            return EncodedChat(self._tokenizer.encode(text), chat.images())
        token_ids = []
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                token_ids.append(self._tokenizer.markers[piece])
            else:
                token_ids += self._tokenizer.encode_plain(piece.replace(_BREAK, ""))
        return EncodedChat(token_ids, chat.images())

    def frame_image(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return token_ids  # The template has written whatever goes around them.

    def _try_calls(self, source: str, calls: CallFormat | None) -> None:
        """Learn how the template takes earlier calls, and which must be written for it."""
        shows_calls = False
        for style in (*_CALL_STYLES, _CALL_STYLES[0]):
            self._call_style = style
            if shows_calls := self._shows(_USER, _CALL):
                break
        self.calls = calls or detect_calls(source + self._try(Chat([_USER, _CALL], tools=[_TOOL])))
        if not (self.calls or shows_calls or self._shows_tools):
            self.calls = _DEFAULT_CALLS
        self._writes_calls_with_text = not self._shows(_USER, replace(_CALL, parts=_ANSWER.parts))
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
        return replace(chat, messages=self._with_known_roles(messages), tools=tools)

    def _render(self, chat: Chat) -> str:
        variables: dict[str, Any] = {"tools": self._inert_json(list(chat.tools)) or None, "documents": None}
        if chat.thinking is not None:  # Templates know it by either name.
            variables |= {"thinking": chat.thinking, "enable_thinking": chat.thinking}
        if chat.effort is not None:
            variables["reasoning_effort"] = self._inert(chat.effort)
        variables |= {name: self._inert_json(value) for name, value in chat.template_kwargs.items()}
        variables["strftime_now"] = datetime.fromtimestamp(chat.created, UTC).strftime
        turns = [self._turn(message) for message in chat.messages]
        try:
            return self._template.render(
                variables, messages=turns, add_generation_prompt=chat.add_generation_prompt
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = well_formed(str(error).replace(_BREAK, ""))[:300]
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
            **dict.fromkeys(("reasoning_content", "reasoning"), message.reasoning or None),
        }
        return turn | {key: self._inert(value) for key, value in texts.items() if value is not None}

    def _call(self, call: ToolCall) -> Json:
        parsed = call.parsed_arguments() if self._call_style.parsed_arguments else None
        if self._call_style.parsed_arguments and self.calls and self.calls.tags:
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
            text, found = self._control.subn(lambda match: match[0][0] + _BREAK + match[0][1:], text)
        return text

    def _inert_json(self, value: object) -> Any:
        if isinstance(value, dict):
            return {self._inert(key): self._inert_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert_json(item) for item in value]
        return self._inert(value) if isinstance(value, str) else value


def _values(call: ToolCall) -> Json:
    """Arguments that are no JSON object are shown as one argument."""
    parsed = call.parsed_arguments()
    return {"arguments": call.arguments} if parsed is None else parsed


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
    return environment
