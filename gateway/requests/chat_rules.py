"""Validates and normalizes a chat, by rules that hold for every API and every model."""

import re
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from daybreak_core.chat.messages import REASONING_EFFORTS, ROLES, Chat, Json
from daybreak_core.chat.parsers.formats import NAME_CHARACTERS
from daybreak_core.errors import RequestError
from gateway.errors import quoted
from gateway.requests.limits import MAX_CALL_NAME_LENGTH

_NAME = re.compile(NAME_CHARACTERS + "{1,128}")
_FUNCTION_FIELDS = {
    "description": (str, "a string"),
    "parameters": (dict, "a JSON schema"),
    "strict": (bool, "true or false"),
}


def validate_chat(chat: Chat) -> Chat:
    """Validate a chat's messages, tools and template options, and return a normalized copy.

    The copy drops the null fields of each tool's `function`, but keeps nulls inside its parameter schema. Its
    `enable_reasoning` comes from the first of these that is set: the template options `enable_thinking` and
    `thinking`, `enable_reasoning`, and `reasoning_effort`, where any effort but "none" turns reasoning on.
    The effort "none" then becomes None. Those two template options and any null ones are removed, and
    `continue_final_message` turns `add_generation_prompt` off. Raises RequestError for an invalid chat.
    """
    _check_messages(chat)
    tools = [_checked_tool(tool, f"tools[{index}]") for index, tool in enumerate(chat.tools)]
    _check_choice(chat, [tool["function"]["name"] for tool in tools])

    if chat.reasoning_effort not in (None, *REASONING_EFFORTS):
        efforts = ", ".join(REASONING_EFFORTS)
        _reject(
            f"`reasoning_effort` is {quoted(chat.reasoning_effort)}. Give one of {efforts}.",
            "reasoning_effort",
        )
    kwargs = {key: value for key, value in chat.template_kwargs.items() if value is not None}
    # transformers takes the next two as its own arguments. As template variables they would have no effect.
    if kwargs.pop("continue_final_message", chat.continue_final_message) != chat.continue_final_message:
        _reject(
            "`chat_template_kwargs` cannot set `continue_final_message`. Give that in the request itself.",
            "chat_template_kwargs",
        )
    if "chat_template" in kwargs:
        _reject(
            "`chat_template_kwargs` cannot set `chat_template`. Serve the model with --chat-template.",
            "chat_template_kwargs",
        )
    switches = [kwargs.pop(key) for key in ("enable_thinking", "thinking") if key in kwargs]
    if not all(isinstance(switch, bool) for switch in switches):
        _reject("In `chat_template_kwargs`, give true or false for thinking.", "chat_template_kwargs")
    settings = (*switches, chat.enable_reasoning, chat.reasoning_effort and chat.reasoning_effort != "none")
    return replace(
        chat,
        tools=tools,
        enable_reasoning=next((bool(each) for each in settings if each is not None), None),
        reasoning_effort=None if chat.reasoning_effort == "none" else chat.reasoning_effort,
        template_kwargs=kwargs,
        add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
    )


def _check_messages(chat: Chat) -> None:
    if not chat.messages:
        _reject("`messages` is empty. Give at least one message.")
    for index, message in enumerate(chat.messages):
        if message.role not in ROLES:
            _reject(f"`messages[{index}].role` is {quoted(message.role)}. Give one of {', '.join(ROLES)}.")
        if message.role != "assistant" and (message.tool_calls or message.reasoning):
            _reject(
                f"`messages[{index}]` has `tool_calls` or `reasoning_content`, which only an "
                "assistant's message can have. Correct its role."
            )
        for call in message.tool_calls:
            if len(call.name) > MAX_CALL_NAME_LENGTH:
                _reject(
                    f"A call in `messages[{index}]` has too long a `name`. Give at most "
                    f"{MAX_CALL_NAME_LENGTH:,} characters."
                )
    last = chat.messages[-1]
    if chat.continue_final_message and (last.role != "assistant" or last.tool_calls):
        _reject(
            "Only an assistant's text can be continued. End the chat with one, or leave out "
            "`continue_final_message`.",
            "continue_final_message",
        )


def _checked_tool(tool: Json, param: str) -> Json:
    """Validate a tool definition, and return it as {"type": "function", "function": ...}.

    Null fields of `function` are dropped, but nulls inside its schema stay. A `description` or `strict`
    beside `function` is moved into it if missing there. `param` is the tool's path, for errors.
    """
    if tool.get("type") not in (None, "function") or not isinstance(tool.get("function"), dict):
        _reject(f'`{param}` is no function. Give {{"type": "function", "function": {{"name": ...}}}}.', param)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    # Some clients put these keys next to `function`, where the Responses API has them.
    function |= {key: tool[key] for key in ("description", "strict") if key not in function and tool.get(key)}
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        _reject(
            f"`{param}` has the name {quoted(name)}. Give 1 to 128 letters, digits, `_`, `-`, `.` or `/`.",
            f"{param}.function.name",
        )
    for key, (kind, wanted) in _FUNCTION_FIELDS.items():
        if key in function and not isinstance(function[key], kind):
            _reject(f"The `{key}` of `{param}` is not valid. Give {wanted}.", f"{param}.function.{key}")
    return {"type": "function", "function": function}


def _check_choice(chat: Chat, names: list[str]) -> None:
    """Raise RequestError if the tool `names` have a duplicate, or cannot satisfy the chat's `tool_choice`."""
    if len(known := set(names)) < len(names):
        twice = next(name for name, count in Counter(names).items() if count > 1)
        _reject(f"Two of `tools` have the name {quoted(twice)}. Rename one.", "tools")
    for name in chat.allowed_tools or ():
        if name not in known:
            _reject(f"`tool_choice` names {quoted(name)}, which is not in `tools`. Add it.", "tool_choice")
    if chat.tool_choice == "required" and not (names if chat.allowed_tools is None else chat.allowed_tools):
        _reject("`tool_choice` requires a call, but there is no tool to call. Give `tools`.", "tool_choice")


def _reject(reason: str, param: str = "messages") -> NoReturn:
    raise RequestError(reason, param=param)
