"""`daybreak chat`: one answer, or a conversation, from a running gateway."""

import base64
import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from daybreak_cli.http import DEFAULT_URL, ApiKeyOption, UrlOption, call_gateway
from daybreak_cli.output import print_error
from daybreak_core.errors import SetupError
from daybreak_core.text import decode_text

Json = dict[str, Any]

MAX_IMAGE_BYTES = 47 * 2**20  # What fits in a request as base64.
# A reply is text. These characters would be commands to the terminal.
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    prompt: Annotated[
        str | None, typer.Argument(help="Leave it out for a conversation, or to read a pipe.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A picture for the first message. Repeatable.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the gateway's MODEL.")] = None,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Ask the model of a running mesh, and stream its answer."""
    images = [_image_part(path) for path in image or ()]
    if prompt is None and sys.stdin.isatty():
        _converse(url, api_key, model, images)
        return
    if prompt is None:
        prompt = decode_text(sys.stdin.buffer.read(), "replace").strip()
    if not prompt and not images:
        raise SetupError("The prompt is empty. Give it as an argument or through a pipe.")
    _answer(url, api_key, model, [_user_message(prompt, images)])


def _converse(url: str, api_key: str | None, model: str | None, images: list[Json]) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing and history.
    with call_gateway(url, api_key, "/v1/models", timeout=10):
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
            history += [question, _answer(url, api_key, model, [*history, question])]
        except KeyboardInterrupt:
            continue
        except SetupError as error:
            print_error(str(error))


def _answer(url: str, api_key: str | None, model: str | None, messages: list[Json]) -> Json:
    """Thinking goes to standard error, dimmed on a terminal, so that a pipe gets only the answer."""
    thinking = answer = ""
    try:
        for delta in _stream(url, api_key, model, messages):
            thinking += (thought := delta.get("reasoning") or "")
            _show(thought, sys.stderr, dim=True)
            piece = delta.get("content") or ""
            piece = piece if answer else piece.lstrip(" ")
            if piece and thinking and not answer:
                _show("\n\n", sys.stderr)
            answer += piece
            _show(piece, sys.stdout)
    finally:
        if answer or thinking:
            print(file=sys.stdout if answer else sys.stderr)
    return {"role": "assistant", "content": answer, "reasoning": thinking}


def _show(text: str, stream: TextIO, *, dim: bool = False) -> None:
    if text and stream.isatty():
        text = _TERMINAL_CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[22m" if dim else text
    print(text.encode(stream.encoding, "replace").decode(stream.encoding), end="", file=stream, flush=True)


def _stream(url: str, api_key: str | None, model: str | None, messages: list[Json]) -> Iterator[Json]:
    body = json.dumps({"model": model, "messages": messages, "stream": True}).encode()
    progress = _ProgressLine()
    with call_gateway(url, api_key, "/v1/chat/completions", body) as response, contextlib.closing(progress):
        try:
            if response.status != 200:
                raise SetupError(json.loads(response.read())["error"]["message"])
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b": progress "):
                    progress.show(json.loads(line.removeprefix(b": progress ")))
                if line.startswith(b"data: "):
                    progress.close()
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise SetupError(event["error"]["message"])
                    yield dict(event["choices"][0]["delta"])
        except (ValueError, LookupError, TypeError):
            raise SetupError(
                f"{url} did not answer as a Daybreak gateway (HTTP {response.status}). Correct --url."
            ) from None
    raise SetupError(f"The answer from {url} ended early. See whether Daybreak is running there.")


class _ProgressLine:
    """How much of a long prompt has been read, on a terminal, until the answer takes its place."""

    def __init__(self) -> None:
        self._wanted, self._shown = sys.stderr.isatty(), False

    def show(self, progress: Json) -> None:
        if self._wanted:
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
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read --image {path}: {error.strerror}. Give an image file.") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise SetupError(f"--image {path} is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    # The gateway reads the format from the bytes.
    address = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": address}}
