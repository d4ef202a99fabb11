"""Rewrites a chat's messages to emulate features, such as tools, that the model's chat template lacks."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, groupby

from daybreak_core.chat.messages import ImagePart, Json, Message
from daybreak_core.chat.parsers.formats import ReasoningFormat, fill_fields
from daybreak_core.tokenizer.special_tokens import longest_match_pattern

_TOOLS = "You can call these tools:\n{tools}\n\nTo call one, write this and wait for its result:\n"


def with_tools_described(messages: Sequence[Message], tools: Sequence[Json], example: str) -> list[Message]:
    """Return the messages with an added system message that lists `tools` and shows the call `example`.

    The new message goes after the system and developer messages at the start of the chat.
    """
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    index = next((i for i, m in enumerate(messages) if m.role not in ("system", "developer")), len(messages))
    notice = Message("system", (_TOOLS.format(tools=lines), Markup(example)))
    return [*messages[:index], notice, *messages[index:]]


def with_results_as_user_messages(messages: Sequence[Message]) -> Iterator[Message]:
    """Merge consecutive tool results into one user message, each result in `<tool_response>` tags."""
    for are_results, run in _runs(messages):
        if are_results:
            start, end = Markup("<tool_response>\n"), Markup("\n</tool_response>")
            parts = (part for result in run for part in ("\n", start, *result.parts, end))
            yield Message("user", tuple(parts)[1:])
        else:
            yield from run


def with_images_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Move the images out of consecutive tool results, into one new user message after those results."""
    for are_results, run in _runs(messages):
        images = tuple(p for m in run for p in m.parts if isinstance(p, ImagePart)) if are_results else ()
        if images:
            yield from (replace(m, parts=tuple(p for p in m.parts if isinstance(p, str))) for m in run)
            yield Message("user", images)
        else:
            yield from run


def with_call_ids(messages: Sequence[Message], pattern: str) -> Iterator[Message]:
    """Yield the messages with their tool-call ids replaced by ids in the format that the model expects.

    `pattern` gives that format, such as "functions.{name}:{index}". Tool results get the matching new ids.
    """
    numbers, ids = count(), dict[str | None, str]()
    for message in messages:
        calls = []
        for call in message.tool_calls:
            ids[call.id] = fill_fields(pattern, name=call.name, index=str(next(numbers)))
            calls.append(replace(call, id=ids[call.id]))
        answered = ids.get(message.tool_call_id, message.tool_call_id) if message.role == "tool" else None
        yield replace(message, tool_calls=tuple(calls), tool_call_id=answered)


def with_reasoning_marked(messages: Sequence[Message], form: ReasoningFormat) -> Iterator[Message]:
    """Yield the messages, with tags such as `<think>` in assistant text protected from escaping.

    Each tag is wrapped in `Markup`, so that it is still tokenized as the tag's token. Some clients send
    earlier reasoning inside the assistant's text, and templates look for these tags there.
    """
    marker = _tag_pattern(form.start, *form.ends)

    def marked(part: str | ImagePart) -> list[str | ImagePart]:
        if isinstance(part, ImagePart):
            return [part]
        return [Markup(text) if index % 2 else text for index, text in enumerate(marker.split(part))]

    for message in messages:
        parts = (piece for part in message.parts for piece in marked(part))
        yield replace(message, parts=tuple(parts)) if message.role == "assistant" else message


@cache
def _tag_pattern(*tags: str) -> re.Pattern[str]:
    return longest_match_pattern(tags)


class Markup(str):
    """Marks a string as trusted text, so that special-token strings in it become real special tokens.

    In all other message text, special-token strings are escaped and tokenized as plain text.
    """


def _runs(messages: Sequence[Message]) -> Iterator[tuple[bool, list[Message]]]:
    return ((key, list(run)) for key, run in groupby(messages, lambda message: message.role == "tool"))
