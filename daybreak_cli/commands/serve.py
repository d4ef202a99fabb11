"""Defines `daybreak serve`, which has one option for each field of `Settings`."""

import inspect
import os
import signal
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import GROUPS
from daybreak_cli.options import serve_option
from daybreak_core.telemetry.logs import configure_logging


def serve(config: str | None, **options: Any) -> None:
    """Serve a model: start all the services on this host, or only one service with --role.

    Each option is also DAYBREAK_<OPTION> in the environment, and a key of the --config file.
    """
    # Until the event loop takes over, SIGTERM raises KeyboardInterrupt, so that a download cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_logging("daybreak")
    settings = resolve(options, config, os.environ)
    from daybreak_cli.launcher.startup import start  # Slow to import, and the other commands do not need it.

    start(settings)


def _annotations() -> Iterator[tuple[str, Any]]:
    """Yield the name and the Typer annotation of each parameter of `serve`."""
    yield "config", Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file of these options.")]
    for title, flags in GROUPS.items():
        for flag in flags:
            if flag.name == "model":
                option = typer.Argument(metavar="MODEL", help=flag.help, show_default=False)
            else:
                option = serve_option(flag.name, panel=title)
            yield flag.name, Annotated[(bool if flag.kind is bool else str) | None, option]


# A function's signature is Typer's only public way to declare options, so `serve` is given the full one.
serve.__annotations__ = dict(_annotations())
serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in serve.__annotations__.items()
    ]
)
