"""Flags of `daybreak serve`, for the commands that take some of them."""

import os
from typing import Annotated, Any, get_args

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import FLAGS
from daybreak_core.settings import Settings

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]


def serve_option(name: str, help: str | None = None) -> Any:
    """Typer only collects the text, and `resolve` checks it."""
    flag = FLAGS[name]
    choices = "" if flag.metavar else f"{', '.join(get_args(flag.kind))}. "
    return typer.Option(
        flag.spelling, metavar=flag.metavar or "NAME", help=choices + (help or flag.help), hidden=flag.hidden
    )


def settings_of(context: typer.Context) -> Settings:
    """From those of the command's parameters that are flags of `serve`, or else from their variables."""
    options = {name: value for name, value in context.params.items() if name in FLAGS}
    variables = [FLAGS[name].variable for name in options]
    return resolve(options, None, {name: os.environ.get(name, "") for name in variables})
