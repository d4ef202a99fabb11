"""`daybreak key`: make an API key, and add its hash to a key file."""

import json
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from mesh.errors import SetupError
from mesh.key_file import DEFAULT_TENANT, VERSION, hash_key, parse_key_file
from mesh.text_file import read_text


def key(
    file: Annotated[Path, typer.Argument(help="The gateway's --api-keys-file. It is made if need be.")],
    tenant: Annotated[str, typer.Option(help="Whose key it is.")] = DEFAULT_TENANT,
    admin: Annotated[bool, typer.Option("--admin", help="Allow status, metrics and drain too.")] = False,
) -> None:
    """Print a new API key. The file gets only its hash, so it cannot be shown again."""
    from filelock import FileLock  # Slow to import, and of no use to the other commands.

    secret = f"dbk-{secrets.token_urlsafe(32)}"
    entry = f'\n[[keys]]\nsha256 = "{hash_key(secret.encode())}"\ntenant = {json.dumps(tenant)}\n'
    path = file.expanduser().resolve()
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            text = read_text(path, "the key file").replace("\r\n", "\n").rstrip() if path.exists() else ""
            text = f"{text or f'version = {VERSION}'}\n{entry}" + "admin = true\n" * admin
            parse_key_file(text, file)
            _replace(path, text)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}. Choose another place.") from error
    print(secret)


def _replace(path: Path, text: str) -> None:
    """A gateway may read the file at any moment, and must never see half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder) / path.name
        new.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, new)
        os.replace(new, path)
