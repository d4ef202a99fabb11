"""Declares `daybreak doctor`."""

import os
from typing import Annotated

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.options import serve_option


def doctor(
    context: typer.Context,
    device: Annotated[str | None, serve_option("device", "The device to check.")] = None,
    quantization: Annotated[str | None, serve_option("quantization", "Default: each in turn.")] = None,
    dtype: Annotated[str | None, serve_option("dtype")] = None,
    kv_cache_dtype: Annotated[str | None, serve_option("kv_cache_dtype")] = None,
    threads: Annotated[str | None, serve_option("threads")] = None,
    instruction_set: Annotated[str | None, serve_option("instruction_set")] = None,
    backend: Annotated[str | None, serve_option("backend")] = None,
    redis: Annotated[str | None, serve_option("redis")] = None,
    host: Annotated[str | None, serve_option("host")] = None,
    port: Annotated[str | None, serve_option("port")] = None,
    grpc_port: Annotated[str | None, serve_option("grpc_port")] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="The TOML file of `serve`.")] = None,
) -> None:
    """Check this host's drivers, Redis, ports and operators, and print a report to paste.

    It reads the same environment and file as `serve`. The exit status is 1 if a check fails.
    """
    options = {name: value for name, value in context.params.items() if name != "config"}
    settings = resolve(options, config, os.environ)
    from daybreak_cli.tools.doctor.run import run_doctor

    raise typer.Exit(0 if run_doctor(settings) else 1)
