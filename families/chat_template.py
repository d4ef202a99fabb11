"""The chat format of models that ship a Jinja template."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from families.chat import ChatFormat, ImagePart, Message
from families.description import Model
from families.generation import named_tokens, read_optional
from families.tokenizer import Tokenizer, well_formed
from mesh.errors import RequestError, SetupError

# Breaks up a control token's spelling on its way through the template. No well-formed text has it.
_BREAK = "\ud800"


def load_chat_format(model: Model, tokenizer: Tokenizer, override: Path | None = None) -> ChatFormat | None:
    """None if the model has no template."""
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
    return TemplateFormat(source, tokenizer, named_tokens(model)) if isinstance(source, str) else None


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
        longest_first = sorted((text for text in tokenizer.controls if len(text) > 1), key=len, reverse=True)
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

        # Templates drop or refuse what they did not foresee, so try this one out.
        self._has_developer = re.search("""["']developer["']""", source) is not None
        self._takes_strings = True
        self._takes_strings = self._shows_all("user")
        self._takes_system = self._shows_all("system", "user")
        self._takes_many_systems = self._shows_all("system", "system", "user", "assistant", "system", "user")

    def encode(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> list[int]:
        text = self._render(self._with_known_roles(messages), add_generation_prompt)
        if _BREAK not in text:
            return self._tokenizer.encode(text)
        token_ids = []
        for index, piece in enumerate(self._control.split(text)):
            if index % 2:
                token_ids.append(self._tokenizer.controls[piece])
            else:
                token_ids += self._tokenizer.encode_plain(piece.replace(_BREAK, ""))
        return token_ids

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        turns = [self._turn(message) for message in messages]
        try:
            return self._template.render(
                messages=turns, add_generation_prompt=add_generation_prompt, tools=None, documents=None
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).replace(_BREAK, "")
            raise RequestError(
                f"The model's chat template refuses the messages: {reason}", param="messages"
            ) from error

    def _shows_all(self, *roles: str) -> bool:
        texts = [f"probe{index}text" for index in range(len(roles))]
        try:
            rendered = self._render([Message(r, (t,)) for r, t in zip(roles, texts, strict=True)], True)
        except RequestError:
            return False
        return all(text in rendered for text in texts)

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
        turn = {"role": message.role, "content": parts[0]["text"] if is_string else parts}
        labels = {"name": message.name, "tool_call_id": message.tool_call_id}
        return turn | {key: self._inert(value) for key, value in labels.items() if value is not None}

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
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
