"""Creates files and folders that only their owner can read, whatever the umask is."""

import os
from pathlib import Path

FILE_MODE = 0o600
FOLDER_MODE = 0o700


def make_private_folder(folder: Path) -> None:
    """Create `folder` and its missing parents with mode 0700. Folders that exist keep their modes."""
    for path in reversed((folder, *folder.parents)):
        if not path.is_dir():
            path.mkdir(FOLDER_MODE, exist_ok=True)


def private_opener(path: str, flags: int) -> int:
    """Open a file, creating it with mode 0600. Pass this as the `opener` of `open`."""
    return os.open(path, flags, FILE_MODE)
