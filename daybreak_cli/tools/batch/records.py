"""Parses a batch's input file: JSONL in OpenAI's batch format, with one request on each line."""

import codecs
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from daybreak_cli.http import Json
from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
EXAMPLE = '{"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
# The default priority of a record. Higher numbers run later, and other requests default to 0.
PRIORITY = 1000
# Replaces undecodable bytes, so that they fail only their own line. Valid text never decodes to it.
UNDECODABLE = "\udcff"
codecs.register_error("mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class BatchRecord:
    """Holds one line of the input file: a request that is ready to send, or the reason why it is invalid."""

    line: int
    # A hash of the parsed request, which survives a change of encoding, spacing or line number.
    digest: str
    custom_id: str | int | None
    url: str = ""
    body: bytes = b""
    # Why the line cannot be sent, or None if it can.
    problem: str | None = None


def read_records(path: Path) -> list[BatchRecord]:
    """Return a record for each non-blank line. An invalid line's record holds the reason in `problem`.

    A request that sets no `priority` gets `PRIORITY`. Raises a SetupError if no line is a valid request.
    """
    records: list[BatchRecord] = []
    lines_by_id: dict[str | int, int] = {}
    # `splitlines` would also break at U+2028, which JSON allows in a string.
    for number, line in enumerate(re.split("\r\n|\r|\n", read_text(path, "the batch file", "mark")), 1):
        if text := line.strip().strip("\ufeff\x1a"):  # Concatenated files keep their BOMs and EOF marks.
            records.append(_parse_record(number, text, lines_by_id))
    if not records:
        raise SetupError(f"{path} is empty. Write one request a line, like {EXAMPLE}")
    if all(record.problem for record in records):
        raise SetupError(f"No line of {path} is a request. Line {records[0].line}: {records[0].problem}")
    return records


def _parse_record(number: int, text: str, lines_by_id: dict[str | int, int]) -> BatchRecord:
    """Parse the input file's line `number` into a record, which holds the reason if the line is invalid.

    `lines_by_id` maps each `custom_id` seen so far to its line number, to find duplicates. It is updated.
    """
    custom_id = None
    try:
        request = _parse_json(text)
        if type(request.get("custom_id")) not in (str, int):
            raise ValueError("`custom_id` is missing. Give a string that no other line has.")
        custom_id = request["custom_id"]
        if (first := lines_by_id.setdefault(custom_id, number)) != number:
            raise ValueError(f"Line {first} has the same `custom_id`. Give each line its own.")
        url, body = _route_and_body(request)
    except ValueError as error:
        return BatchRecord(number, _digest(number, text), custom_id, problem=str(error))
    low = body if body.get("priority") is not None else {**body, "priority": PRIORITY}
    return BatchRecord(number, _digest(custom_id, url, body), custom_id, url, json.dumps(low).encode())


def _parse_json(text: str) -> Json:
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


def _route_and_body(request: Json) -> tuple[str, Json]:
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
