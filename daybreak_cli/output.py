"""Prints the commands' errors, tables and JSON, and checks the paths that they will write to.

Text is never parsed as Rich markup, since it may come from a server or a file.
"""

import dataclasses
import importlib.util
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from daybreak_core.errors import SetupError

# The exit status of a run that did only part of its job. 1 is a failure, and 2 a bad command line.
EXIT_INCOMPLETE = 3
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

# A table cell. Numbers are right-aligned with thousands separators, and None is shown as a dash.
Cell = str | Text | int | float | None


def print_error(message: str) -> None:
    typer.echo(f"{typer.style('Error:', fg='red', bold=True)} {message}", err=True)


def print_json(value: object) -> None:
    """Print `value` as indented JSON. Dataclasses become objects, and NaN and infinity become null."""
    print(json.dumps(_plain(value), indent=2))


def check_writable(flag: str, path: Path | None) -> None:
    """Raise a SetupError if the file at `path` cannot be written, so that a long run is not wasted.

    A `path` of None passes. `flag` is the option to name in the message.
    """
    if path and (
        os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK)
    ):
        raise SetupError(f"Cannot write {flag} {path}. Give a file in a folder that exists and is writable.")


def check_plot(path: Path | None) -> None:
    """Raise a SetupError if the `--plot` file cannot be written as an image, or matplotlib is missing.

    A `path` of None means that no plot was asked for, and passes.
    """
    check_writable("--plot", path)
    if path and path.suffix.lower() not in PLOT_SUFFIXES:
        raise SetupError(f"--plot is {path}. Give a name that ends in {', '.join(PLOT_SUFFIXES)}.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib. Run `pip install matplotlib`.")


def console() -> Console:
    """Return a Rich console for standard output, with markup off. It is 200 columns wide in a pipe."""
    return Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False, emoji=False)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table under a bold title.

    A column is right-aligned if it holds numbers or its name starts with ">", which is not printed. If all
    names are empty, there is no header row.
    """
    cells, has_names = list(rows), any(name.removeprefix(">") for name in columns)
    table = Table(
        box=box.SIMPLE_HEAD, show_header=has_names, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )
    for number, name in enumerate(columns):
        is_number = name.startswith(">") or any(isinstance(row[number], int | float) for row in cells)
        table.add_column(name.removeprefix(">"), justify="right" if is_number else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(_text, row))
    output = console()
    output.print(Text(title, "bold"), table, "", sep="\n")


def size_text(count: float) -> str:
    """Format a number of bytes in binary units, such as "1.50 GiB"."""
    power = min(int(math.log2(max(count, 1))) // 10, 5)
    size = count / 1024**power
    return f"{size:,.{1 + (size < 10)}f} {'KMGTP'[power - 1]}iB" if power else f"{count:.0f} B"


def count_text(count: int) -> str:
    """Format a count with a k, M, B or T suffix, such as "1.7 B"."""
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {'kMBT'[power - 1]}" if power else str(count)


def seconds_text(seconds: float) -> str:
    """Format a duration in seconds, milliseconds or microseconds, whichever suits its size."""
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _text(cell: Cell) -> Text:
    if cell is None:
        return Text("-", "dim")
    if isinstance(cell, float):
        return Text(f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}")
    return cell if isinstance(cell, Text) else Text(f"{cell:,}" if isinstance(cell, int) else cell)


def _plain(value: Any) -> Any:
    """Convert the dataclasses, containers and paths in `value` to JSON types, and NaN or infinity to None."""
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, PurePath) else value
