"""Declares `daybreak key`."""

from pathlib import Path
from typing import Annotated

import typer

from daybreak_cli.tools.key import add_key
from daybreak_core.key_file import DEFAULT_TENANT


def key(
    file: Annotated[Path, typer.Argument(help="The gateway's --api-keys-file. It is created if missing.")],
    tenant: Annotated[str, typer.Option(help="The tenant that the key belongs to.")] = DEFAULT_TENANT,
    admin: Annotated[
        bool, typer.Option("--admin", help="Allow status, metrics, drains and rollouts.")
    ] = False,
) -> None:
    """Create an API key and print it. The key file gets only a hash, so the key cannot be shown again."""
    print(add_key(file, tenant, admin=admin))
