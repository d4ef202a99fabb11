"""Turns the flags of `daybreak serve` into Typer options, for `serve` and the commands that share some."""

import os
from typing import Annotated, Any

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import FLAGS
from daybreak_core.settings import Settings

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")]


def serve_option(name: str, help: str | None = None, panel: str | None = None) -> Any:
    """Return a Typer option for the `Settings` field `name`, as `daybreak serve` spells and describes it.

    `help` replaces the field's help text, and `panel` is the section of --help that lists the option. Typer
    only collects the value as text, which `launcher.configuration.resolve` validates later.
    """
    flag = FLAGS[name]
    choices = f" Choices: {', '.join(flag.choices)}." if flag.choices and not flag.metavar else ""
    return typer.Option(
        f"{flag.spelling}/{flag.negation}" if flag.negation else flag.spelling,
        metavar=None if flag.kind is bool else flag.metavar or "NAME",
        help=(help or flag.help) + choices,
        hidden=flag.hidden,
        show_default=False,
        rich_help_panel=panel,
    )


def settings_of(context: typer.Context) -> Settings:
    """Build `Settings` from the options of the running Typer command.

    Only options that `daybreak serve` also has are used. An option that the user left out takes its value
    from its DAYBREAK_* environment variable. No config file is read, and settings for which the command has
    no option keep their defaults.
    """
    options = {name: value for name, value in context.params.items() if name in FLAGS}
    variables = [FLAGS[name].variable for name in options]
    return resolve(options, None, {name: os.environ.get(name, "") for name in variables})
