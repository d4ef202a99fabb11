"""Implements `daybreak chat`: streams one answer from a gateway, or holds a conversation on a terminal."""

import asyncio
import base64
import contextlib
import importlib
import json
import re
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TextIO

from daybreak_cli.http import FORMAT_ERRORS, HttpClient, Json
from daybreak_cli.output import print_error
from daybreak_core.errors import SetupError
from daybreak_core.text import decode_text

MAX_IMAGE_BYTES = 47 * 2**20  # The largest file that fits in a request once it is base64.
# Control characters, which a terminal would obey instead of showing.
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(client: HttpClient, prompt: str | None, image_paths: Sequence[Path]) -> None:
    """Print the answer to `prompt`. With no prompt, read one from a pipe, or converse on a terminal.

    "No prompt" means None, and an empty one is an error unless there are images. The images go with the first
    message. `client` is closed at the end.
    """
    images = [_image_part(path) for path in image_paths]
    if prompt is None and not sys.stdin.isatty():
        prompt = decode_text(sys.stdin.buffer.read(), "replace").strip()
    if prompt == "" and not images:
        raise SetupError("The prompt is empty. Give it as an argument or through a pipe.")
    with asyncio.Runner() as runner:
        try:
            if prompt is None:
                _converse(runner, client, images)
            else:
                runner.run(_print_answer(client, [_user_message(prompt, images)]))
        finally:
            runner.run(client.aclose())


def _converse(runner: asyncio.Runner, client: HttpClient, images: list[Json]) -> None:
    """Answer each typed line until Ctrl-D, or Ctrl-C at the prompt. The images go with the first message.

    A question whose answer fails or is interrupted is left out of the conversation's history.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing and history.
    runner.run(client.call("/v1/models", read_timeout=10))  # A wrong URL or key fails before any typing.
    print("Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    history: list[Json] = []
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if not line.strip():
            continue
        question = _user_message(line, [] if history else images)
        try:
            history += [question, runner.run(_print_answer(client, [*history, question]))]
        except KeyboardInterrupt:
            continue
        except SetupError as error:
            print_error(str(error))


async def _print_answer(client: HttpClient, messages: list[Json]) -> Json:
    """Print the reply to `messages` as it streams, and return it as an assistant message.

    Reasoning goes to standard error, dimmed on a terminal, so that a pipe gets only the answer.
    """
    reasoning = answer = ""
    try:
        async for delta in _stream_deltas(client, messages):
            reasoning += (thought := delta.get("reasoning") or "")
            _show(thought, sys.stderr, dim=True)
            piece = delta.get("content") or ""
            piece = piece if answer else piece.lstrip(" ")
            if piece and reasoning and not answer:
                _show("\n\n", sys.stderr)
            answer += piece
            _show(piece, sys.stdout)
    finally:
        if answer or reasoning:
            print(file=sys.stdout if answer else sys.stderr)
    return {"role": "assistant", "content": answer, "reasoning": reasoning}


def _show(text: str, stream: TextIO, *, dim: bool = False) -> None:
    """Print part of a reply at once. On a terminal, control characters are removed first."""
    if text and stream.isatty():
        text = _TERMINAL_CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[22m" if dim else text
    print(text.encode(stream.encoding, "replace").decode(stream.encoding), end="", file=stream, flush=True)


async def _stream_deltas(client: HttpClient, messages: list[Json]) -> AsyncIterator[Json]:
    body, is_finished = {"model": client.model, "messages": messages, "stream": True}, False
    with contextlib.closing(_PrefillProgress()) as progress:
        try:
            async for event in client.events(
                "/v1/chat/completions", body, read_timeout=None, on_comment=progress.on_comment
            ):
                progress.close()
                is_finished |= bool(event["choices"][0].get("finish_reason"))
                yield dict(event["choices"][0]["delta"])
        except FORMAT_ERRORS:
            raise client.wrong_format_error() from None
    if not is_finished:
        raise SetupError(f"The answer from {client.url} ended early. See whether Daybreak is running there.")


class _PrefillProgress:
    """Shows on a terminal how much of a long prompt has been prefilled, until the answer begins."""

    def __init__(self) -> None:
        self._wanted, self._shown = sys.stderr.isatty(), False

    def on_comment(self, comment: str) -> None:
        if self._wanted and comment.startswith("progress "):
            progress = json.loads(comment.removeprefix("progress "))
            done, total = progress["computed_tokens"], progress["prompt_tokens"]
            line = f"Reading the prompt: {done:,} of {total:,} tokens ({100 * done // max(total, 1)}%)"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = True

    def close(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._wanted = self._shown = False


def _user_message(text: str, images: list[Json]) -> Json:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def _image_part(path: Path) -> Json:
    """Read an image file into a message part that holds it as a data URL."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read --image {path}: {error.strerror}. Give an image file.") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise SetupError(f"--image {path} is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    # The media type can be generic, because the gateway detects the format from the bytes.
    address = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": address}}
