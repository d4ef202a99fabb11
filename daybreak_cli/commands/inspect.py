"""Declares `daybreak inspect`."""

from typing import Annotated

import typer

from daybreak_cli.commands.shared_options import JsonOption
from daybreak_cli.options import ModelArgument, serve_option, settings_of
from daybreak_cli.output import print_json


def inspect(
    context: typer.Context,
    model: ModelArgument,
    revision: Annotated[str | None, serve_option("revision")] = None,
    hf_overrides: Annotated[str | None, serve_option("hf_overrides")] = None,
    dtype: Annotated[str | None, serve_option("dtype")] = None,
    kv_cache_dtype: Annotated[str | None, serve_option("kv_cache_dtype")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, parameters and operators, or how it differs from a supported architecture.

    No weights are read. The exit status is 1 if Daybreak cannot serve the model as it is.
    """
    settings = settings_of(context)
    from daybreak_cli.tools.inspect.inspection import inspect_model
    from daybreak_cli.tools.inspect.report import print_inspection

    inspection = inspect_model(settings)
    (print_json if as_json else print_inspection)(inspection)
    raise typer.Exit(1 if inspection.problems else 0)
