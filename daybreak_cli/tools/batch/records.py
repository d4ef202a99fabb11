"""The input: OpenAI's batch JSONL, a request on each line."""

import codecs
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

Json = dict[str, Any]

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
EXAMPLE = '{"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
# Higher gives way. Other requests have 0 unless they say otherwise.
PRIORITY = 1000
# Stands for bytes that are no text, so that they spoil only their line. No decoder gives it otherwise.
UNDECODABLE = "\udcff"
codecs.register_error("mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class Record:
    line: int
    # Of what the line means, so it outlasts another encoding, spacing or place in the file.
    digest: str
    custom_id: str | int | None
    url: str = ""
    body: bytes = b""
    # Why it cannot be sent.
    fault: str | None = None


def read_records(path: Path) -> list[Record]:
    records: list[Record] = []
    lines_by_id: dict[str | int, int] = {}
    # `splitlines` would also break at U+2028, which JSON allows in a string.
    for number, line in enumerate(re.split("\r\n|\r|\n", read_text(path, "the batch file", "mark")), 1):
        if text := line.strip().strip("\ufeff\x1a"):  # Files that were joined keep their marks.
            records.append(_record(number, text, lines_by_id))
    if not records:
        raise SetupError(f"{path} is empty. Write one request a line, like {EXAMPLE}")
    if all(record.fault for record in records):
        raise SetupError(f"No line of {path} is a request. Line {records[0].line}: {records[0].fault}")
    return records


def _record(number: int, text: str, lines_by_id: dict[str | int, int]) -> Record:
    custom_id = None
    try:
        request = _parsed(text)
        if type(request.get("custom_id")) not in (str, int):
            raise ValueError("`custom_id` is missing. Give a string that no other line has.")
        custom_id = request["custom_id"]
        if (first := lines_by_id.setdefault(custom_id, number)) != number:
            raise ValueError(f"Line {first} has the same `custom_id`. Give each line its own.")
        url, body = _call(request)
    except ValueError as error:
        return Record(number, _digest(number, text), custom_id, fault=str(error))
    low = body if body.get("priority") is not None else {**body, "priority": PRIORITY}
    return Record(number, _digest(custom_id, url, body), custom_id, url, json.dumps(low).encode())


def _parsed(text: str) -> Json:
    if UNDECODABLE in text:
        raise ValueError("It is cut short, or in another encoding. Save it as UTF-8.")
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"It is not JSON ({error.msg}, column {error.colno}). Write one whole object a line."
        ) from None
    except RecursionError:
        raise ValueError("It is nested too deeply. Flatten it.") from None
    if not isinstance(request, dict):
        raise ValueError(f"It is not a JSON object. Write one request a line, like {EXAMPLE}")
    return request


def _call(request: Json) -> tuple[str, Json]:
    url, body = request.get("url"), request.get("body")
    if str(request.get("method") or "POST").upper() != "POST":
        raise ValueError("`method` is not POST. Give that, or leave it out.")
    if url not in ROUTES:
        raise ValueError(f"`url` is {url!r:.80}. Give one of {', '.join(ROUTES)}.")
    if not isinstance(body, dict):
        raise ValueError("`body` is not an object. Give the request's fields in one.")
    if body.get("stream"):
        raise ValueError("A batch cannot `stream`. Leave that out.")
    return url, body


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
