"""The cold tier's folder: one file for each frame. Every method blocks.

A file appears under its name only when it is whole. Nothing is synced, since a file that a power cut has
torn fails its checksum and costs only a recompute. So there is no journal, and the folder is its own index.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, FOLDER_MODE, make_private_folder, private_opener
from kvstore.eviction import Entry
from kvstore.frame import HEADER_BYTES, Label

logger = logging.getLogger(__name__)

# Raise it with any change to the folder's layout, or to the frame's.
VERSION = 1
# The owner before may still be on its way out.
LOCK_SECONDS = 5.0
_FILE_NAME = re.compile(r"(0[1-3][0-9a-f]{64})-(0|[1-9][0-9]{0,8})")


class Disk:
    def __init__(self, folder: Path) -> None:
        """Takes the folder for this process. It touches nothing there that it did not make."""
        self.folder = folder
        self._root = folder / f"daybreak-kv-{VERSION}"
        self._lock = FileLock(folder / "daybreak-kv.lock", mode=FILE_MODE, thread_local=False)
        try:
            make_private_folder(folder)
            self._lock.acquire(LOCK_SECONDS)
            for other in folder.iterdir():
                if re.fullmatch("daybreak-kv-[0-9]+", other.name) and other != self._root:
                    logger.warning("Removing %s, which is in the format of another release.", other)
                    shutil.rmtree(other, ignore_errors=True)
            make_private_folder(self._root)
            self._root.chmod(FOLDER_MODE)  # Blocks give away their prompts, and a copy may have opened it.
        except Timeout:
            raise SetupError(f"Another service is using {folder}. Give each its own --kv-dir.") from None
        except OSError as error:
            self.close()
            raise SetupError(
                f"Cannot write in {folder} ({error.strerror}). Choose another --kv-dir."
            ) from None

    def close(self) -> None:
        self._lock.release()

    def identity(self) -> str:
        """A name that stays with the folder, so that a restarted node has the same share of the keys."""
        file = self._root / "identity"
        with contextlib.suppress(OSError):
            if re.fullmatch(b"[0-9a-f]{16}", kept := file.read_bytes()):
                return kept.decode()
        fresh = secrets.token_hex(8)
        # If this fails, its blocks are rebalanced after each start.
        with contextlib.suppress(OSError), open(file, "w", opener=private_opener) as written:
            written.write(fresh)
        return fresh

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def scan(self) -> list[tuple[int, Entry]]:
        """Each entry and when it was last used, without opening a file. Leftovers are removed."""
        found: dict[bytes, tuple[int, Entry]] = {}
        for path in self._root.glob("??/*"):
            with contextlib.suppress(OSError):
                status, match = path.stat(), _FILE_NAME.fullmatch(path.name)
                if match and status.st_size >= HEADER_BYTES:
                    entry = Entry(bytes.fromhex(match[1]), status.st_size - HEADER_BYTES, int(match[2]), 0)
                    if entry.name not in found and path.parent.name == match[1][2:4]:
                        found[entry.name] = status.st_mtime_ns, entry
                        continue
                path.unlink()
        return list(found.values())

    def write(self, entry: Entry, payload: bytes, time_ns: int) -> None:
        path = self._path(entry.name, entry.depth)
        unfinished = path + ".part"
        try:
            if not os.path.isdir(parent := os.path.dirname(path)):
                make_private_folder(Path(parent))
            with open(unfinished, "wb", opener=private_opener) as file:
                file.write(entry.label.seal(payload))
                file.write(payload)
            os.utime(unfinished, ns=(time_ns, time_ns))
            os.replace(unfinished, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            raise

    def read(self, name: bytes, depth: int) -> bytes:
        """Raises OSError or FrameError unless the file is intact."""
        with open(self._path(name, depth), "rb", buffering=0) as file:
            header, payload = file.read(HEADER_BYTES), file.readall()
        Label.named(name).check(header, payload)
        return payload

    def touch(self, files: Iterable[tuple[bytes, int]], time_ns: int) -> None:
        for name, depth in files:
            with contextlib.suppress(OSError):
                os.utime(self._path(name, depth), ns=(time_ns, time_ns))

    def remove(self, files: Iterable[tuple[bytes, int]]) -> None:
        for name, depth in files:
            with contextlib.suppress(OSError):
                os.unlink(self._path(name, depth))

    def _path(self, name: bytes, depth: int) -> str:
        return f"{self._root}/{name[1]:02x}/{name.hex()}-{depth}"
