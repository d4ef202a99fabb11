"""The `daybreak` command."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from cli.batch.command import batch
from cli.bench.command import bench
from cli.chat import chat
from cli.doctor.command import doctor
from cli.drain import drain
from cli.eval.command import evaluations
from cli.inspect.command import inspect
from cli.key import key
from cli.output import print_error
from cli.plan.command import plan
from cli.quantize import quantize
from cli.rollout.command import rollout
from cli.serve import serve
from cli.status import status
from cli.verify.command import verify
from mesh.errors import SetupError

# Typer's own tracebacks print local variables, among them keys.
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
    """Serve quantized models through a mesh of vision, prefill and decode services."""


def main() -> None:
    try:
        app(prog_name="daybreak")
    except SetupError as error:
        print_error(str(error))
        sys.exit(1)
