"""Checks a model's files against the SHA-256 hashes in its daybreak-manifest.json.

The hash of a large file is cached until the file changes.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from filelock import FileLock

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, make_private_folder, private_opener
from daybreak_core.hub.manifest import MANIFEST, listed_hashes

log = logging.getLogger(__name__)

MIN_CACHED_BYTES = 64 << 20
READERS = 4


def assets_folder() -> Path:
    """Return the folder that caches file hashes and local copies of models from object stores.

    It lies beside the hub's downloads, so that --cache-dir, which holds computed files, may be read-only.
    """
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "daybreak"


def check_hashes(folder: Path, names: Iterable[str]) -> None:
    """Raise a SetupError if a named file's SHA-256 is not the one in the folder's daybreak-manifest.json.

    A file that is unreadable or is not in the manifest raises too. A folder without a manifest is not
    checked.
    """
    if not (hashes := listed_hashes(folder)):
        return

    def check(name: str) -> None:
        path = folder / name
        if name not in hashes:
            raise SetupError(f"{path} is not listed in the {MANIFEST} beside it. Fetch the model again.")
        try:
            found = sha256_of(path)
        except OSError as error:
            raise SetupError(
                f"Cannot read {path}, which {MANIFEST} lists: {error.strerror}. Fetch the model again."
            ) from error
        if found != hashes[name]:
            raise SetupError(
                f"{path} is damaged: its SHA-256 is not the one in {MANIFEST}. Delete {path.resolve()} and "
                f"fetch it again. If you changed it on purpose, put {found} in the manifest."
            )

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(check, names))


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256 in hex. The hash of a large file is cached until the file changes."""
    status = path.stat()
    if status.st_size < MIN_CACHED_BYTES:
        return _hash_file(path)
    path = path.resolve()
    return _cached_sha256(
        path, f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    )


@cache
def _cached_sha256(path: Path, stamp: str) -> str:
    """Return a file's SHA-256, cached on disk so that the processes of a host hash the file only once.

    `stamp` is the cache key, made of the file's path, size, times and inode. If the cache is not writable,
    each process hashes the file.
    """
    entry = assets_folder() / "hashes-1" / hashlib.sha256(stamp.encode(errors="replace")).hexdigest()[:32]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            make_private_folder(entry.parent)
            stack.enter_context(FileLock(entry.with_suffix(".lock"), mode=FILE_MODE))
        with contextlib.suppress(OSError):
            if len(cached := entry.read_bytes()) == hashlib.sha256().digest_size:
                return cached.hex()
        log.info("Checking the SHA-256 of %s", path)
        digest = _hash_file(path)
        with contextlib.suppress(OSError), open(entry, "wb", opener=private_opener) as file:
            file.write(bytes.fromhex(digest))
        return digest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
