"""Gives `daybreak serve --join` the secrets it needs to add workers to a running server on this host.

The secrets are the Redis URL and the mesh token, with which services authenticate to each other. They never
cross the HTTP API, which may have no key. The gateway writes them to a file that only its own user can read,
and gives out the file's path.
"""

import asyncio
import json
import os
import tempfile
from dataclasses import replace
from typing import IO

from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings

VERSION = 1
FIELDS = ("redis", "mesh_token", "deployment")
LIFETIME_SECONDS = 10


class JoinFileWriter:
    """Writes the Redis URL and the inter-service token to a short-lived private file.

    The gateway does this for `daybreak serve --join`, which reads the file in order to add workers.
    """

    def __init__(self, settings: Settings) -> None:
        self._text = json.dumps({"version": VERSION} | {name: getattr(settings, name) for name in FIELDS})
        self._file: IO[str] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def write(self) -> str:
        """Write the secrets to a private temporary file, and return the file's path.

        The file is deleted `LIFETIME_SECONDS` after the last call. Until then, further calls return the same
        file.
        """
        if self._timer:
            self._timer.cancel()
        if not self._file or self._file.closed:
            self._file = tempfile.NamedTemporaryFile("w", prefix="daybreak-")  # noqa: SIM115
            self._file.write(self._text)
            self._file.flush()
        self._timer = asyncio.get_running_loop().call_later(LIFETIME_SECONDS, self._file.close)
        return self._file.name


def read_join_file(path: str, settings: Settings) -> Settings:
    """Return `settings` with the Redis URL, inter-service token and deployment name of a running server.

    They are read from the file at `path`, which that server's gateway wrote and this user must own.
    """
    try:
        with open(path) as file:
            values = json.load(file) if os.fstat(file.fileno()).st_uid == os.getuid() else {}
        if values["version"] == VERSION:
            return replace(settings, **{name: values[name] for name in FIELDS})
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise SetupError(
        "--join is for a mesh that this user runs on this host, with this release of Daybreak. "
        "For any other, start the workers with --role and --redis."
    )
