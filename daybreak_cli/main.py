"""Registers the subcommands of `daybreak`, and provides its entry point."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from daybreak_cli.commands.batch import batch
from daybreak_cli.commands.bench import bench
from daybreak_cli.commands.chat import chat
from daybreak_cli.commands.doctor import doctor
from daybreak_cli.commands.drain import drain
from daybreak_cli.commands.eval import evaluations
from daybreak_cli.commands.inspect import inspect
from daybreak_cli.commands.key import key
from daybreak_cli.commands.plan import plan
from daybreak_cli.commands.quantize import quantize
from daybreak_cli.commands.rollout import rollout
from daybreak_cli.commands.serve import serve
from daybreak_cli.commands.status import status
from daybreak_cli.commands.verify import verify
from daybreak_cli.output import print_error
from daybreak_core.errors import SetupError
from daybreak_core.telemetry.otel_variables import drop_malformed_limits

# Typer's own tracebacks print local variables, which may hold API keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    serve,
    chat,
    batch,
    status,
    drain,
    rollout,
    key,
    bench,
    quantize,
    inspect,
    plan,
    verify,
    doctor,
):
    app.command()(command)
app.add_typer(evaluations, name="eval")


def _print_version(wanted: bool) -> None:
    if wanted:
        installed = next(iter(importlib.metadata.distributions(name="daybreak")), None)
        print("daybreak", installed.version if installed else "(run from source, not installed)")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve LLMs with disaggregated vision, prefill and decode services."""


def main() -> None:
    """Run the command line. A SetupError is printed without a traceback, and gives exit status 1."""
    drop_malformed_limits()
    try:
        app(prog_name="daybreak")
    except SetupError as error:
        print_error(str(error))
        sys.exit(1)
