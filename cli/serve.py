"""`daybreak serve`: its options, and the checks that come before anything slow."""

import asyncio
import inspect
import os
import signal
from dataclasses import replace
from typing import Annotated, Any, get_args

import typer

from cli.configuration import resolve
from cli.flags import GROUPS, Flag
from cli.launcher import launch
from cli.output import print_error
from cli.service import run_service
from families.registry import open_model
from families.resources import check_resources
from families.source import fetch_weights
from mesh.addresses import check_port, listen_address
from mesh.errors import SetupError
from mesh.logs import configure_logging
from mesh.redis_client import connect
from mesh.settings import Settings


def serve(config: str | None, **options: Any) -> None:
    """Serve a model: the whole mesh on this host, or one service of it with --role.

    Each option is also DAYBREAK_<OPTION> in the environment, and a key of the --config file.
    """
    # Until the event loop takes over, SIGTERM unwinds as Ctrl-C does, so a download cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    configure_logging("daybreak")
    settings = _with_checked_ports(resolve(options, config, os.environ))
    if settings.redis:
        asyncio.run(_check_redis(settings.redis))
    model = open_model(settings)
    if settings.role == "vision" and model.architecture.image_token_id is None:
        raise SetupError(f"{model.name} takes no images, so it needs no vision service. Leave this one out.")
    if settings.role != "gateway":
        check_resources(settings, model)
        fetch_weights(settings.model)
    if settings.role is None:
        launch(settings, model)
    else:
        configure_logging(settings.role)
        run_service(replace(settings, model=str(model.folder), served_model_name=model.name), print_error)


def _with_checked_ports(settings: Settings) -> Settings:
    """Port 0 becomes a number here, so that a restarted gateway comes back at the same address."""
    if settings.role:
        check_port(*listen_address(settings), "--listen")
    if settings.role not in (None, "gateway"):
        return settings
    if settings.port == settings.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {settings.port}. Give each its own.")
    while True:
        port = check_port(settings.host, settings.port, "--port")
        grpc_port = check_port(settings.host, settings.grpc_port, "--grpc-port")
        if port != grpc_port:
            return replace(settings, port=port, grpc_port=grpc_port)


async def _check_redis(url: str) -> None:
    await (await connect(url)).aclose()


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
