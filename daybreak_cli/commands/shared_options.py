"""Declares the options that several commands share: the server's URL, its API key, and `--json`."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"
UrlOption = Annotated[str, typer.Option(envvar="DAYBREAK_URL", help="The gateway's HTTP address.")]
ApiKeyOption = Annotated[
    str | None,
    typer.Option(
        envvar="DAYBREAK_API_KEY", help="The server's key. Default: the one a local server generated."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
