"""Implements `daybreak key`: generates an API key and adds its hash to a key file."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import make_private_folder, private_opener
from daybreak_core.key_file import VERSION, hash_key, parse_key_file
from daybreak_core.text import read_text


def add_key(file: Path, tenant: str, *, admin: bool) -> str:
    """Generate an API key, append its hash to the key file, and return the key.

    The file is created if it is missing, and is left unchanged if the result would not be a valid key file.
    """
    secret = f"dbk-{secrets.token_urlsafe(32)}"
    entry = f'\n[[keys]]\nsha256 = "{hash_key(secret.encode())}"\ntenant = {json.dumps(tenant)}\n'
    path = file.expanduser().resolve()
    try:
        make_private_folder(path.parent)
        with _locked(path.parent):
            text = read_text(path, "the key file").replace("\r\n", "\n").rstrip() if path.exists() else ""
            text = f"{text or f'version = {VERSION}'}\n{entry}" + "admin = true\n" * admin
            parse_key_file(text, file)
            _replace(path, text)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}. Choose another place.") from error
    return secret


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive `flock` on the key file's folder for the duration of the `with` block.

    A lock file would not do: one that `sudo` left behind would shut out the key file's owner.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    """Write `text` to the file, keeping an existing one's owner, mode and ACL so that gateways can read it.

    The file is replaced atomically. If this user may not set the owner, it is overwritten in place instead,
    and if that is not allowed either, it is replaced and changes owner.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder) / path.name
        with open(new, "w", encoding="utf-8", opener=private_opener) as file:
            if path.exists():
                status = path.stat()
                try:
                    os.fchown(file.fileno(), status.st_uid, status.st_gid)
                except OSError:  # Only root may give a file to another user, or to a group that it is not in.
                    with contextlib.suppress(PermissionError):
                        _overwrite(path, text)
                        return
                shutil.copystat(path, new)
            file.write(text)
        os.replace(new, path)


def _overwrite(path: Path, text: str) -> None:
    """Write over the file in place without emptying it first, since a gateway may read it at any time."""
    with open(path, "r+b") as file:
        file.write(text.encode())
        file.truncate()
