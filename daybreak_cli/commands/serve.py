"""`daybreak serve` and its options."""

import inspect
import os
import signal
from typing import Annotated, Any, get_args

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import GROUPS, Flag
from daybreak_core.settings import Settings
from daybreak_core.telemetry.logs import configure_logging


def serve(config: str | None, **options: Any) -> None:
    """Serve a model: the whole mesh on this host, or one service of it with --role.

    Each option is also DAYBREAK_<OPTION> in the environment, and a key of the --config file.
    """
    # Until the event loop takes over, SIGTERM unwinds as Ctrl-C does, so a download cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_logging("daybreak")
    settings = resolve(options, config, os.environ)
    from daybreak_cli.launcher.startup import start  # Slow to import, and of no use to the client commands.

    start(settings)


def _parameter(flag: Flag, group: str) -> inspect.Parameter:
    """Typer only collects the text. `resolve` checks it, as it does the environment's and the file's."""
    default = getattr(Settings, flag.name, None)
    text = f"{flag.help} Default: {default}." if default and "Default" not in flag.help else flag.help
    if flag.name == "model":
        return _keyword("model", str, typer.Argument(metavar="MODEL", help=text, show_default=False))
    if not flag.metavar and flag.kind is not bool:
        text = f"{', '.join(get_args(flag.kind))}. {text}"
    option = typer.Option(
        flag.spelling,
        metavar=None if flag.kind is bool else flag.metavar or "NAME",
        help=text,
        hidden=flag.hidden,
        show_default=False,
        rich_help_panel=group,
    )
    return _keyword(flag.name, bool if flag.kind is bool else str, option)


def _keyword(name: str, kind: Any, info: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, info]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


# Typer reads a command's options from its signature.
serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        _keyword("config", str, typer.Option(metavar="FILE", help="A TOML file of these options.")),
        *(_parameter(flag, group) for group, flags in GROUPS.items() for flag in flags),
    ]
)
serve.__annotations__ = {name: p.annotation for name, p in inspect.signature(serve).parameters.items()}
