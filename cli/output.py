"""How the command tells of a fault."""

import typer


def print_error(message: str) -> None:
    typer.echo(f"{typer.style('Error:', fg='red', bold=True)} {message}", err=True)
