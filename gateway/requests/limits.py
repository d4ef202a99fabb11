"""Defines the size limit of every string, list and map in a request, for both REST and gRPC.

Each API looks a limit up by the field's name while it walks its own schema, so a new field gets the default
limit for its type. `gateway.requests.json_limits` bounds JSON that has no schema, such as a tool's
parameters.
"""

from daybreak_core.chat.parsers.grammar import MAX_GRAMMAR_BYTES
from daybreak_core.errors import RequestError

MAX_REQUEST_BYTES = 64 * 2**20
MAX_TEXT_LENGTH = 2**24
MAX_TOKEN_IDS = 2**20
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
# The limit on all messages, parts, calls, tools and the objects nested in them together. It is needed because
# the limits of nested lists multiply.
MAX_OBJECTS = 2 * MAX_MESSAGES
# The limit on the characters of a tool namespace's name and description, times its number of functions, since
# each function gets a copy of both.
MAX_NAMESPACE_TEXT = 2**22
# The limit on the name of an earlier tool call, which chat templates repeat in each of the call's results.
MAX_CALL_NAME_LENGTH = 1024
MAX_CHOICES = 256
MAX_IMAGES = 64
# The limit on `n` x the prompts' tokens x (`logprobs` + 1), for a reply that echoes its prompts.
MAX_ECHOED_ENTRIES = 2**23
# The limit on `n` x the prompts' characters for such a reply, since one token can be a hundred characters.
MAX_ECHOED_LENGTH = 2**26
# Limits count characters. Deleting these bytes from UTF-8 leaves one byte for each character.
UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))

_DEFAULT_LIMITS: dict[type, int] = {str: 65_536, list: 4096, dict: 4096}
_TEXTS = (
    "prompt", "content", "text", "input", "output", "system", "instructions", "arguments", "description",
    "reasoning", "reasoning_content", "thinking", "refusal", "context", "parameters", "chat_template_kwargs",
)  # fmt: skip
_GRAMMARS = (
    "regex", "grammar", "json", "schema", "json_schema", "guided_regex", "guided_grammar", "guided_json",
)  # fmt: skip
_LIMITS: dict[type, dict[str, int]] = {
    str: {
        **dict.fromkeys(_TEXTS, MAX_TEXT_LENGTH),
        **dict.fromkeys(_GRAMMARS, MAX_GRAMMAR_BYTES),
        **dict.fromkeys(("url", "image_url", "data"), MAX_REQUEST_BYTES),
        **dict.fromkeys(("stop", "stop_sequences", "cache_salt"), 1024),
    },
    list: {
        **dict.fromkeys(("prompt", "prompt_token_ids", "tokens", "token_ids"), MAX_TOKEN_IDS),
        **dict.fromkeys(("messages", "input"), MAX_MESSAGES),
        **dict.fromkeys(("tools", "allowed_tools"), MAX_TOOLS),
        **dict.fromkeys(("choice", "guided_choice", "texts"), 65_536),
        **dict.fromkeys(("stop", "stop_sequences"), 64),
        **dict.fromkeys(("offsets", "finished"), MAX_CHOICES),
    },
    dict: {"logit_bias": 65_536},
}
_UNITS: dict[type, str] = {str: "characters", list: "items", dict: "keys"}


class ObjectCounter:
    """Counts the messages, parts, calls and tools of one request during parsing, to enforce MAX_OBJECTS."""

    __slots__ = ("_count",)

    def __init__(self, start: int = 0) -> None:
        self._count = start

    def add(self, count: int = 1) -> None:
        """Add `count` objects to the total. Raises ValueError if the total exceeds MAX_OBJECTS."""
        self._count += count
        if self._count > MAX_OBJECTS:
            raise ValueError(
                f"A request may have {MAX_OBJECTS:,} messages, parts, calls and tools in all. Send less"
            )


def size_limit(field: str, kind: type) -> int:
    """Return the maximum length of a value of the type `kind` in the request field named `field`.

    The length is in characters for `str`, items for `list`, and keys for `dict`. A field with no limit of its
    own gets the default for `kind`.
    """
    return _LIMITS[kind].get(field, _DEFAULT_LIMITS[kind])


def over_limit(kind: type, limit: int) -> str:
    """Return the error text for a `str`, `list` or `dict` that is longer than `limit`."""
    return f"It has too many {_UNITS[kind]}. Give at most {limit:,}"


def invalid_field(param: str, reason: str) -> RequestError:
    """Return a RequestError that says why a field is invalid.

    `param` is the field's path, or "" if the request's body as a whole is at fault.
    """
    subject = f"`{param}`" if param else "The body"
    return RequestError(f"{subject} is not valid. {reason}.", param=param or None)


def check_echoed_length(length: int) -> None:
    """Raise RequestError if `length`, the characters of prompt text that `echo` repeats, is too large."""
    if length > MAX_ECHOED_LENGTH:
        raise RequestError(
            f"With `echo`, `n` x the prompts' characters may be at most {MAX_ECHOED_LENGTH:,}. "
            "Lower `n`, or split the request.",
            param="echo",
        )


def check_size(field: str, value: object) -> None:
    """Raise RequestError if `value` is a string, list or dict that is too long for the field named `field`.

    Use this for a field that accepts several types, and so gets no size limit from its schema.
    """
    if isinstance(value, str | list | dict) and len(value) > (limit := size_limit(field, type(value))):
        raise invalid_field(field, over_limit(type(value), limit))
