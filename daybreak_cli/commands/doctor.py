"""`daybreak doctor` and its options."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.options import serve_option
from daybreak_cli.tools.doctor import software
from daybreak_cli.tools.doctor.report import Report
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.auto_device import accelerator_candidates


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
    settings, report = resolve(options, config, os.environ), Report()
    from daybreak_cli.tools.doctor import network  # Slow to import, and of no use to the other commands.

    report.heading("Host")
    software.check_host(report)
    network.check_redis(report, settings.redis)
    network.check_ports(report, settings)
    report.heading("Device")
    _check_device(report, settings)
    report.conclude()
    raise typer.Exit(int(report.has_failed))


def _check_device(report: Report, settings: Settings) -> None:
    # `serve` would fall back to the CPU, which hides the very fault that this command is run to find.
    if candidates := accelerator_candidates(settings):
        report.check("device", f"--device auto tries {candidates[0]}, and uses the CPU if that fails")
        settings = replace(settings, device=candidates[0])
    if settings.device == "npu" or settings.backend == "ascend":
        software.check_ascend(report)
    elif settings.device == "cuda" or settings.backend == "triton":
        software.check_cuda(report)
    try:
        from daybreak_cli.tools.doctor.operators import check_operators
    except Exception as error:  # Torch imports torch_npu by itself, and that fails without CANN.
        report.check("torch", f"cannot be imported: {error.__cause__ or error}", "FAIL")
        return
    try:
        check_operators(report, settings)
    except SetupError as error:
        report.check("back end", str(error), "FAIL")
