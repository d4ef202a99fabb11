"""Reads and writes the state folder, which holds a user's private files that must survive restarts.

These are the generated secrets, and the record of which model revision a rollout made the stable one.
"""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import make_private_folder


def state_folder() -> Path:
    """Return the folder for files that survive restarts, by default ~/.local/state/daybreak.

    It is separate from --cache-dir, which users share, copy and delete.
    """
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "daybreak"


def read_state(path: Path) -> str:
    """Return a state file's text. Raises PermissionError if another user owns the file."""
    with path.open(encoding="utf-8", errors="replace") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(0, "it belongs to another user")
        return file.read()


def write_state(path: Path, text: str) -> None:
    """Replace a state file atomically, with mode 0600.

    Missing parent folders are created with mode 0700.
    """
    with _staged(path, text) as staged:
        staged.replace(path)


def stored_secret(path: Path, flag: str, prefix: str = "") -> str:
    """Return the secret in `path`, generating one that starts with `prefix` on first use.

    Raises SetupError if the file cannot be written or read, is empty, belongs to another user, or is open to
    all users. `flag` is the option by which a user could give the secret instead, for the error message.
    """
    try:
        if not path.exists():
            # A link never replaces a file, so services that start together agree on the first one's secret.
            with (
                _staged(path, f"{prefix}{secrets.token_hex(32)}\n") as staged,
                contextlib.suppress(FileExistsError),
            ):
                os.link(staged, path)
        secret, mode = read_state(path).strip(), path.stat().st_mode
        # Kubernetes adds group access to every file of a volume, so only world access is refused.
        if mode & 0o006:
            raise SetupError(f"Other users have access to {path}. Delete it, and a new secret is generated.")
    except OSError as error:
        raise SetupError(
            f"Cannot keep a generated secret in {path}: {error.strerror}. Give {flag}, or set "
            "XDG_STATE_HOME to a folder that this user can write."
        ) from error
    if not secret:
        raise SetupError(f"{path} is empty. Delete it, and a new secret is generated.")
    return secret


@contextlib.contextmanager
def _staged(path: Path, text: str) -> Iterator[Path]:
    """Write `text` to a temporary file of mode 0600 beside `path`, and yield the temporary file."""
    make_private_folder(path.parent)
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
