"""Renders chats with a model's Jinja chat template, and loads the chat format of any model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from daybreak_core.architectures.description import Model
from daybreak_core.chat import rewrites
from daybreak_core.chat.jinja_sandbox import BREAK
from daybreak_core.chat.kimi import KimiFormat, uses_kimi_format
from daybreak_core.chat.messages import Chat, ChatFormat, EncodedChat, Message, TextCheck, ToolCall
from daybreak_core.chat.parsers.formats import ReasoningFormat, ToolCallFormat
from daybreak_core.chat.template_files import find_templates
from daybreak_core.chat.template_probe import probe_template
from daybreak_core.chat.template_renderer import TemplateRenderer
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.tokenizer.tokenizer import Tokenizer

# Marks the end of a message that is to be continued. The rendered prompt is cut there.
_CUT = "\ud801"
# The template variables that a request's `chat_template_kwargs` may not replace.
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "strftime_now")
# Shown to a model whose template does not describe tools.
_EXAMPLE = ToolCall("tool_name", '{"parameter": "value"}')


def load_chat_format(
    model: Model,
    tokenizer: Tokenizer,
    override: Path | None = None,
    call_format: ToolCallFormat | None = None,
) -> ChatFormat | None:
    """Return the object that renders the model's chats into prompts, or None if the model cannot chat.

    A Jinja chat template is used if there is one, and otherwise the built-in format of Kimi K3 if it applies.
    `override` is the file given by --chat-template. `call_format` is the format that --tool-call-parser
    names, and None means that it is detected.
    """
    default, tool_use = find_templates(model, override)
    variables = tokenizer.named_tokens
    if tool_use is not None:
        with_tools = TemplateFormat(tool_use, tokenizer, variables, call_format, is_for_tools=True)
        plain = (
            None
            if default is None
            else TemplateFormat(default, tokenizer, variables, with_tools.tool_call_format)
        )
        return TemplatePair(plain, with_tools)
    if default is not None:
        return TemplateFormat(default, tokenizer, variables, call_format)
    if not uses_kimi_format(model, tokenizer):
        return None
    if call_format not in (None, KimiFormat.tool_call_format):
        raise SetupError("This model's calls have the format kimi_k3. Leave --tool-call-parser out.")
    return KimiFormat(tokenizer, model.architecture.image_token_id)


class TemplatePair:
    """Implements `ChatFormat` for a model that has a separate `tool_use` template for chats with tools."""

    def __init__(self, default: "TemplateFormat | None", tool_use: "TemplateFormat") -> None:
        self._default, self._tool_use = default, tool_use
        self.tool_call_format = tool_use.tool_call_format
        self.reasoning_format = (default and default.reasoning_format) or tool_use.reasoning_format

    @property
    def reasoning_format(self) -> ReasoningFormat | None:
        return self._tool_use.reasoning_format

    @reasoning_format.setter
    def reasoning_format(self, form: ReasoningFormat | None) -> None:
        for template in filter(None, (self._default, self._tool_use)):
            template.reasoning_format = form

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

    def wrap_image_tokens(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return self._tool_use.wrap_image_tokens(token_ids, size)


class TemplateFormat:
    """Implements `ChatFormat` with one Jinja chat template.

    The constructor finds out which chat features the template supports. `encode` rewrites a chat to emulate
    the unsupported features, renders the chat, and tokenizes the result.
    """

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, str],
        call_format: ToolCallFormat | None = None,
        *,
        is_for_tools: bool = False,
    ) -> None:
        """Compile the template `source`, and render sample chats to find out which features it supports.

        `variables` holds template globals, such as `bos_token`. If `call_format` is None, the tool-call
        format is detected from the template. `is_for_tools` marks a `tool_use` template, which may fail on a
        chat that has no tools.
        """
        self._tokenizer = tokenizer
        self._renderer = TemplateRenderer(source, tokenizer, variables)
        self._support = probe_template(self._renderer, source, tokenizer, call_format, is_for_tools)
        self.tool_call_format = self._renderer.tool_call_format
        self.reasoning_format = self._support.reasoning_format

    def encode(self, chat: Chat, check_text: TextCheck | None = None) -> EncodedChat:
        self._check_template_kwargs(chat)
        chat = self._rewritten(chat)
        text = self._renderer.render(chat)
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
        pieces = [piece.replace(BREAK, "") for piece in self._renderer.marker_pattern.split(text)]
        return EncodedChat(self._tokenizer.encode_pieces(pieces), chat.images())

    def wrap_image_tokens(self, token_ids: list[int], size: tuple[int, int]) -> list[int]:
        return token_ids  # The template has already written whatever surrounds an image.

    def _check_template_kwargs(self, chat: Chat) -> None:
        for name in chat.template_kwargs:
            if name in _RESERVED_VARIABLES or name in self._renderer.template.globals:
                raise RequestError(
                    f"`chat_template_kwargs` has `{name}`, which the server sets. Leave it out.",
                    param="chat_template_kwargs",
                )

    def _rewritten(self, chat: Chat) -> Chat:
        """Rewrite the parts of a chat that the template does not support, so that they reach the prompt.

        For example, tool results become user messages. The reasoning of earlier turns is not rescued in this
        way, so the template may drop it. The tools are left out if `tool_choice` is "none". With
        `continue_final_message`, the end of the last message is marked, so that `encode` can cut the prompt
        there.
        """
        messages, tools = chat.messages, () if chat.tool_choice == "none" else chat.tools
        if tools and not self._support.renders_tools:
            messages = rewrites.with_tools_described(
                messages, tools, self._renderer.write_tool_calls([_EXAMPLE])
            )
        if self.tool_call_format and self.tool_call_format.call_id:
            messages = list(rewrites.with_call_ids(messages, self.tool_call_format.call_id))
        if not self._support.tool_results:
            messages = list(rewrites.with_results_as_user_messages(messages))
        elif not self._support.tool_result_images:
            messages = list(rewrites.with_images_after_results(messages))
        if self.reasoning_format:
            messages = list(rewrites.with_reasoning_marked(messages, self.reasoning_format))
        if chat.continue_final_message:
            last = replace(messages[-1], parts=(*messages[-1].parts, rewrites.Markup(_CUT)))
            messages = [*messages[:-1], last]
        return replace(
            chat,
            messages=self._with_known_roles(messages),
            tools=tools if self._support.accepts_tools else (),
        )

    def _with_known_roles(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrite a chat's system and developer messages into a form that the template supports.

        Only as far as the template requires, developer messages become system messages, system messages are
        merged into one at the start, and that text is moved into the first user message.
        """
        if not self._support.developer_role:
            messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
        systems = [message for message in messages if message.role == "system"]
        if self._support.many_system_messages or not systems:
            return messages
        others = [message for message in messages if message.role != "system"]
        parts = tuple(part for message in systems for part in ("\n\n", *message.parts))[1:]
        if self._support.system_message:
            return [Message("system", parts), *others]
        if others and others[0].role == "user":
            return [replace(others[0], parts=(*parts, "\n\n", *others[0].parts)), *others[1:]]
        return [Message("user", parts), *others]
