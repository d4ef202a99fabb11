"""Declares `daybreak drain`."""

from typing import Annotated

import typer

from daybreak_cli.commands.shared_options import DEFAULT_URL, ApiKeyOption, UrlOption


def drain(
    service: Annotated[str, typer.Argument(metavar="ID", help="As `daybreak status` shows it.")],
    url: UrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
) -> None:
    """Stop one service gracefully: let its requests finish or move, and wait until it has left the mesh."""
    from daybreak_cli.tools.drain import drain_service

    drain_service(url, api_key, service)
    print(f"{service} has left the mesh.")
