"""Stores KV blocks and other cached items (frames) on disk, one file for each. All I/O is blocking.

A file is `daybreak-kv-VERSION/XX/NAME-DEPTH`, where NAME is the frame's name in hex, XX the first byte of its
key, and DEPTH the number of blocks before it in its prompt. The modification time records its last use.

A file appears under its name only when it is complete. Nothing is synced, because a file that a power cut has
torn fails its checksum and costs only a recompute. So there is no write-ahead log, and the folder is its own
index.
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
from kvstore.frame import HEADER_BYTES, FrameHeader

logger = logging.getLogger(__name__)

# Raise it with any change to the folder's layout, or to the frame's.
VERSION = 1
# How long to wait for the folder's lock, because its previous owner may still be exiting.
LOCK_SECONDS = 5.0
_FILE_NAME = re.compile(r"(0[1-3][0-9a-f]{64})-(0|[1-9][0-9]{0,8})")


class DiskTier:
    """Reads and writes cached KV blocks as files in one folder, which it locks against other processes."""

    def __init__(self, folder: Path) -> None:
        """Lock `folder` for this process, and delete cache files of other format versions.

        The folder is created if it is missing, and files beside its `daybreak-kv-VERSION` subfolders are left
        alone. Raises SetupError if it is not writable, or if another process keeps it locked for
        `LOCK_SECONDS`.
        """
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
            # Blocks reveal their prompts, and copying the folder may have loosened its mode.
            self._root.chmod(FOLDER_MODE)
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
        """Return this folder's random id, creating and saving the id on first use.

        KV blocks are assigned to store nodes by this id, so a restarted node is assigned the blocks that it
        has. If the id cannot be saved, each call returns a new one.
        """
        file = self._root / "identity"
        with contextlib.suppress(OSError):
            if re.fullmatch(b"[0-9a-f]{16}", kept := file.read_bytes()):
                return kept.decode()
        fresh = secrets.token_hex(8)
        # If the id cannot be saved, the node's blocks are rebalanced after each start.
        with contextlib.suppress(OSError), open(file, "w", opener=private_opener) as written:
            written.write(fresh)
        return fresh

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def scan(self) -> list[tuple[int, Entry]]:
        """List the KV blocks on disk as (time of last use in nanoseconds, entry), without opening any file.

        Unfinished, duplicate and unrecognized files in the cache's subfolders are deleted.
        """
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
        """Write a KV block to its file atomically, and record `time_ns` as the time of its last use."""
        path = self._path(entry.name, entry.depth)
        unfinished = path + ".part"
        try:
            if not os.path.isdir(parent := os.path.dirname(path)):
                make_private_folder(Path(parent))
            with open(unfinished, "wb", opener=private_opener) as file:
                file.write(entry.header.encode(payload))
                file.write(payload)
            os.utime(unfinished, ns=(time_ns, time_ns))
            os.replace(unfinished, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(unfinished)
            raise

    def read(self, name: bytes, depth: int) -> bytes:
        """Read a KV block's bytes from disk. `depth`, its index in its prompt, is part of the file name.

        Raises OSError if the file is missing, and FrameError if it is damaged.
        """
        with open(self._path(name, depth), "rb", buffering=0) as file:
            raw_header, payload = file.read(HEADER_BYTES), file.readall()
        FrameHeader.named(name).check(raw_header, payload)
        return payload

    def touch(self, files: Iterable[tuple[bytes, int]], time_ns: int) -> None:
        """Record `time_ns` as the last use of these KV blocks, each given as (name, index in its prompt)."""
        for name, depth in files:
            with contextlib.suppress(OSError):
                os.utime(self._path(name, depth), ns=(time_ns, time_ns))

    def remove(self, files: Iterable[tuple[bytes, int]]) -> None:
        for name, depth in files:
            with contextlib.suppress(OSError):
                os.unlink(self._path(name, depth))

    def _path(self, name: bytes, depth: int) -> str:
        return f"{self._root}/{name[1]:02x}/{name.hex()}-{depth}"
