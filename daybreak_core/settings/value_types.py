"""Defines the types of the settings' values, with the pydantic validators that parse and bound them.

A validator's error message completes a sentence such as "--port is 'http': ...".
"""

import contextlib
import ipaddress
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from daybreak_core.chat.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS

# The upper bound on each number in --speculative-config.
MAX_DRAFT_TOKENS = 32

Role = Literal["gateway", "vision", "prefill", "decode", "kvstore"]
Quantization = Literal["w8a8", "w4a16", "w4a8", "none"]
Route = Literal["auto", "split", "local"]
LogFormat = Literal["text", "json"]
BackendName = Literal["reference", "cpu", "ascend", "triton"]
InstructionSet = Literal["auto", "vnni", "avx2", "neon", "portable"]

if TYPE_CHECKING:  # A type checker cannot evaluate a Literal that is built from a table.
    ToolCallParserName = str
    ReasoningParserName = str
else:
    ToolCallParserName = Literal[*TOOL_CALL_FORMATS]
    ReasoningParserName = Literal[*REASONING_FORMATS]


@dataclass(frozen=True)
class Speculation:
    """Configures n-gram speculative decoding, which takes draft tokens from earlier in the same context.

    The fields have the names and meanings of the keys in vLLM's --speculative-config.
    """

    num_speculative_tokens: int
    prompt_lookup_min: int
    prompt_lookup_max: int


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _json_object(value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("""it must be a JSON object, such as '{"key": 1}'""")
    return parsed


def _speculation(value: object) -> Speculation:
    """Parse --speculative-config. As in vLLM, giving only one bound on the n-gram length sets both."""
    given = {key: entry for key, entry in _json_object(value).items() if entry is not None}
    if {given.pop(key) for key in ("method", "model") if isinstance(given.get(key), str)} != {"ngram"}:
        raise ValueError("""it needs "method": "ngram", the only one that is implemented""")
    for key, number in given.items():
        if key not in Speculation.__annotations__:
            raise ValueError(
                f"`{key}` is not implemented; the keys are {', '.join(Speculation.__annotations__)}"
            )
        if type(number) is not int or not 1 <= number <= MAX_DRAFT_TOKENS:
            raise ValueError(f"`{key}` must be a whole number from 1 to {MAX_DRAFT_TOKENS}")
    shortest = given.get("prompt_lookup_min", given.get("prompt_lookup_max", 3))
    longest = given.get("prompt_lookup_max", given.get("prompt_lookup_min", 5))
    if shortest > longest:
        raise ValueError("`prompt_lookup_min` must not exceed `prompt_lookup_max`")
    return Speculation(given.get("num_speculative_tokens", 8), shortest, longest)


def _expand_suffix(value: object) -> object:
    """Convert text such as "8k" or "1.5G" to an integer, and return any other value unchanged.

    As in vLLM, 1k is 1,000 and 1K is 1,024.
    """
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    if isinstance(value, str) and value[-1:] in units and value[:-1].replace(".", "", 1).isdecimal():
        return int(float(value[:-1]) * units[value[-1]])
    return value


def _existing_file(path: Path) -> Path:
    if not os.path.isfile(path):
        raise ValueError("there is no such file")
    return path


def _folder(path: Path) -> Path:
    if not next(part for part in (path, *path.parents) if os.path.exists(part)).is_dir():
        raise ValueError("a file is in the way of that folder")
    return path


def _header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError("it travels in a header, so it must be ASCII with no spaces")
    return text


def _unbracketed(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _split_list(value: object) -> object:
    """Split text into a list. It may be a JSON list, as in vLLM, or names separated by commas or spaces."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(value), list):
            return parsed
    return value.replace(",", " ").split()


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin := text.lower().removesuffix("/")):
        raise ValueError("each must be * or an origin, such as https://chat.example.com:8443")
    return origin


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?", text.lower()):
        raise ValueError("each must be a host name with no scheme or port, *.DOMAIN or *")
    return text


def _media_host(text: str) -> str:
    with contextlib.suppress(ValueError):
        ipaddress.ip_network(address := _unbracketed(text), strict=False)
        return address
    with contextlib.suppress(ValueError):
        return _host_name(text)
    raise ValueError("each must be a host with no scheme or port, *.DOMAIN, *, an address or a network")


# TOML has booleans, which pydantic would otherwise take for 0 and 1.
Count = Annotated[int, Field(ge=0), BeforeValidator(_no_boolean)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_no_boolean)]
PortOrZero = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_no_boolean)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_no_boolean)]
Gibibytes = Annotated[float, Field(gt=0, le=2**20), BeforeValidator(_no_boolean)]
ProcessCount = Annotated[int, Field(ge=1, le=256), BeforeValidator(_no_boolean)]
Size = Annotated[Positive, BeforeValidator(_expand_suffix)]

Text = Annotated[str, Field(min_length=1)]
Host = Annotated[Text, AfterValidator(_unbracketed)]
ApiKey = Annotated[Text, AfterValidator(_header_value)]
RevisionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
DeploymentName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")]
File = Annotated[Path, AfterValidator(_existing_file)]
Folder = Annotated[Path, AfterValidator(_folder)]

Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_split_list)]
HostNames = Annotated[tuple[Annotated[str, AfterValidator(_host_name)], ...], BeforeValidator(_split_list)]
MediaHosts = Annotated[tuple[Annotated[str, AfterValidator(_media_host)], ...], BeforeValidator(_split_list)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
SpeculativeConfig = Annotated[Speculation, BeforeValidator(_speculation)]
