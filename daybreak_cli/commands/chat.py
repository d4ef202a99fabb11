"""Declares `daybreak chat`."""

from pathlib import Path
from typing import Annotated

import typer

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, UrlOption


def chat(
    prompt: Annotated[
        str | None, typer.Argument(help="Leave it out for a conversation, or to read a pipe.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image for the first message. Repeatable.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the gateway's MODEL.")] = None,
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Send a prompt to a running Daybreak server, and stream the model's answer."""
    from daybreak_cli.http import HttpClient
    from daybreak_cli.tools.chat import run_chat

    run_chat(HttpClient(url, api_key, model), prompt, image or ())
