"""Finds out which chat features, such as system messages and tools, a chat template supports.

It renders small sample chats and checks that their text appears in the prompt. This is needed because
templates silently drop, or refuse, whatever their authors did not foresee.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from daybreak_core.chat.messages import Chat, ImagePart, Json, Message, ToolCall
from daybreak_core.chat.parsers.detection import (
    REASONING_PROBE,
    TOOL_CALL_PROBES,
    detect_reasoning_format,
    detect_tool_call_format,
)
from daybreak_core.chat.parsers.formats import ReasoningFormat, ToolCallFormat
from daybreak_core.chat.template_renderer import DEFAULT_TOOL_CALL_FORMAT, TOOL_CALL_STYLES, TemplateRenderer
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.tokenizer.tokenizer import Tokenizer

_SYSTEMS = [Message("system", (f"probe_system{index}",)) for index in range(3)]
_USER = Message("user", ("probe_question",))
_ANSWER = Message("assistant", ("probe_answer",))
# The tool's name is not a probe word, since some templates render the call's id in its place.
_CALL = Message("assistant", (), tool_calls=(ToolCall("lookup", '{"key": "probe_value"}', "call00001"),))
_BROKEN_CALL = Message("assistant", (), tool_calls=(ToolCall("lookup", '{"key": "probe_value', "call00001"),))
_RESULT = Message("tool", ("probe_result",), tool_call_id="call00001")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A.", "parameters": _SCHEMA}}


@dataclass(frozen=True)
class TemplateSupport:
    """Records which chat features a template supports, such as system messages, tools and tool results.

    `TemplateFormat` emulates the unsupported features by rewriting the messages.
    """

    developer_role: bool
    system_message: bool
    many_system_messages: bool  # Several, and also in the middle of a chat.
    accepts_tools: bool  # It does not fail when it is given `tools`.
    renders_tools: bool
    tool_results: bool
    tool_result_images: bool
    reasoning_format: ReasoningFormat | None


def probe_template(
    renderer: TemplateRenderer,
    source: str,
    tokenizer: Tokenizer,
    call_format: ToolCallFormat | None,
    is_for_tools: bool,
) -> TemplateSupport:
    """Render sample chats to find out which features the template `source` supports, and return the findings.

    Also sets the attributes of `renderer` that control how messages are passed to the template. If
    `call_format` is None, the tool-call format is detected. `is_for_tools` marks a `tool_use` template, which
    may fail on a chat that has no tools. Raises a SetupError if the template does not show a user's message.
    """
    # A template from --chat-template may also fail without tools, although it is not named `tool_use`.
    for renderer.needs_tools, renderer.takes_strings in product((is_for_tools, True), (True, False)):
        if _renders(renderer, _USER):
            break
    else:
        raise SetupError(
            "The chat template does not show a user's message. Give one that does with --chat-template."
        )
    renders_tools = _renders(renderer, _USER, tools=[_TOOL])
    _probe_tool_calls(renderer, source, tokenizer, call_format, renders_tools)
    with_reasoning = _try_render(renderer, Chat([_USER, REASONING_PROBE], False, enable_reasoning=True))
    image_markers = _image_markers(renderer, [_USER])
    return TemplateSupport(
        developer_role=re.search("""["']developer["']""", source) is not None,
        system_message=_renders(renderer, _SYSTEMS[0], _USER),
        many_system_messages=_renders(renderer, *_SYSTEMS[:2], _USER, _ANSWER, _SYSTEMS[2], _USER),
        accepts_tools=bool(_try_render(renderer, Chat([_USER], tools=[_TOOL]))),
        renders_tools=renders_tools,
        tool_results=_renders(renderer, _USER, _CALL, _RESULT, only=_RESULT),
        tool_result_images=image_markers <= _image_markers(renderer, [_USER, _CALL, _RESULT]),
        reasoning_format=detect_reasoning_format(source, with_reasoning, tokenizer),
    )


def _probe_tool_calls(
    renderer: TemplateRenderer,
    source: str,
    tokenizer: Tokenizer,
    call_format: ToolCallFormat | None,
    renders_tools: bool,
) -> None:
    """Render sample tool calls to find out how the template wants them passed, and configure `renderer` so.

    Also sets the renderer's tool-call format, which is detected if `call_format` is None. `renders_tools`
    says whether the template shows tool definitions in the prompt.
    """
    renders_calls = False
    for renderer.call_style in (*TOOL_CALL_STYLES, TOOL_CALL_STYLES[0]):  # If none works, the first stays.
        if renders_calls := _renders(renderer, _USER, _CALL):
            break
    renderings = [
        _try_render(renderer, Chat([_USER, turn], False, tools=[_TOOL])) for turn in TOOL_CALL_PROBES
    ]
    call_format = call_format or detect_tool_call_format(source, renderings, tokenizer)
    if not (call_format or renders_calls or renders_tools):
        call_format = DEFAULT_TOOL_CALL_FORMAT
    renderer.tool_call_format = call_format
    renderer.writes_calls_with_text = not _renders(renderer, _USER, replace(_CALL, parts=_ANSWER.parts))
    loses_broken_arguments = renders_calls and not _renders(renderer, _USER, _BROKEN_CALL)
    renderer.needs_object_arguments = loses_broken_arguments or bool(call_format and call_format.tags)
    renderer.writes_calls = not renders_calls


def _image_markers(renderer: TemplateRenderer, messages: Sequence[Message]) -> set[str]:
    """Return the special-token strings that the template writes for an image in the last of `messages`.

    They are found by rendering the chat with and without an image.
    """
    illustrated = replace(messages[-1], parts=(*messages[-1].parts, ImagePart(b"")))
    without, with_image = (
        _try_render(renderer, Chat([*messages[:-1], last])) for last in (messages[-1], illustrated)
    )
    return set(renderer.marker_pattern.findall(with_image)) - set(renderer.marker_pattern.findall(without))


def _renders(
    renderer: TemplateRenderer, *messages: Message, tools: Sequence[Json] = (), only: Message | None = None
) -> bool:
    """Render a sample chat, and return whether all of its `probe_*` words appear in the prompt.

    If `only` is given, just the words of that message are checked.
    """
    chat = Chat(messages, tools=tools)
    rendered = _try_render(renderer, chat)
    return all(word in rendered for word in re.findall(r"probe_\w+", repr(only or chat)))


def _try_render(renderer: TemplateRenderer, chat: Chat) -> str:
    """Render a sample chat, or return "" if the template raises an error."""
    try:
        return renderer.render(replace(chat, tools=[_TOOL]) if renderer.needs_tools else chat)
    except RequestError:
        return ""
