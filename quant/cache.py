"""Caches weights on disk in the kernels' layout, so that the workers on a host convert a model only once.

Checkpoints' content hashes are cached in the same way.
"""

import hashlib
import logging
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, make_private_folder
from daybreak_core.hub.manifest import listed_hashes
from daybreak_core.settings import default_cache_dir
from quant.checkpoint import Checkpoint
from quant.pack_file import map_pack, write_pack

log = logging.getLogger(__name__)

DIGEST_VERSION = 1
WEIGHTS_FOLDER, PROGRESS_FOLDER = "weights", "quantize"  # Within --cache-dir.


def restrict_to_owner(cache_dir: Path) -> None:
    """Remove group and other users' permissions from the cached weights and calibration files in `cache_dir`.

    An existing cache may have been created with looser permissions. `cache_dir` itself is changed only if it
    is the default cache folder, because a folder that the user chose may hold other things. Paths that belong
    to another user or cannot be changed are silently skipped.
    """
    paths = []
    with suppress(RuntimeError):  # A user with no home folder has no default.
        paths += [cache_dir] if cache_dir == default_cache_dir() else []
    for folder in (cache_dir / WEIGHTS_FOLDER, cache_dir / PROGRESS_FOLDER):
        with suppress(OSError):  # The folder is another user's, or a finished run is deleting its progress.
            paths += [folder, *(path for path in folder.rglob("*") if not path.is_symlink())]
    for path in paths:
        with suppress(OSError):  # The path is missing, on a read-only mount, or another user's.
            status = path.stat()
            if status.st_uid == os.geteuid() and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                path.chmod(status.st_mode & stat.S_IRWXU)


def _check_readable(pack: Path) -> None:
    """Raise a SetupError if file permissions keep this user from reading the cached weights file `pack`.

    This happens when another user filled the cache with --prepare-only.
    """
    for path in (*reversed(pack.parents), pack):
        needed = os.R_OK if path == pack else os.X_OK
        if os.path.exists(path) and not os.access(path, needed, effective_ids=True):
            status, user = path.stat(), os.geteuid()
            raise SetupError(
                f"Cannot read the packed weights: {path} belongs to user {status.st_uid} with mode "
                f"{stat.S_IMODE(status.st_mode):04o}, and this process runs as user {user}. Run "
                f"--prepare-only as the user that serves, hand the cache over with `chown -R {user} "
                f"{pack.parents[1]}`, or give another --cache-dir."
            )


class WeightCache:
    """Caches converted weights as files in --cache-dir, which all workers on the host memory-map."""

    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / WEIGHTS_FOLDER
        restrict_to_owner(cache_dir)

    def get(self, recipe: str, make: Callable[[], Iterable[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        """Return a set of cached tensors by name, memory-mapped from disk. `recipe` is the cache key.

        If the entry is missing or damaged, `make` is called first and its tensors are stored. A file lock
        ensures that only one process builds an entry. If the cache folder is read-only, a missing or damaged
        entry raises a SetupError instead.
        """
        path = self._path(recipe)
        _check_readable(path)
        with self._translate_errors():
            if (tensors := map_pack(path)) is not None:
                return tensors
            if self._is_read_only():
                fault = "is damaged or of another version" if path.exists() else "is missing"
                raise SetupError(
                    f"{path} {fault}, and its folder is read-only. Fill it with `daybreak serve "
                    "--prepare-only` and this worker's options, or give --cache-dir a writable folder."
                )
            make_private_folder(self._folder)
            with FileLock(path.with_suffix(".lock"), mode=FILE_MODE):
                # Another worker may have written the file while this one waited for the lock.
                if (tensors := map_pack(path)) is not None:
                    return tensors
                if path.exists():
                    log.warning("%s is damaged or of another version, and is made again", path)
                write_pack(path, make())
            if (tensors := map_pack(path)) is None:
                raise SetupError(f"{path} does not read back as written. Choose another --cache-dir.")
            return tensors

    def content_digest(self, checkpoint: Checkpoint) -> str:
        """Return the SHA-256 of the checkpoint's tensors, from the cache if possible.

        Computing the hash reads every file. If the checkpoint has a manifest with a hash of each file, those
        hashes are the cache key, so the entry is valid on any host. Otherwise the entry is valid for as long
        as the files are unchanged.
        """

        def compute() -> str:
            log.info("Reading the checkpoint, to identify it by its content")
            return checkpoint.content_digest()

        def make() -> list[tuple[str, Tensor]]:
            return [("digest", torch.tensor(list(bytes.fromhex(compute())), dtype=torch.uint8))]

        listed = listed_hashes(checkpoint.folder)
        hashes = [listed.get(path.name) for path in checkpoint.files]
        recipe = f"digest {DIGEST_VERSION} {hashes if all(hashes) else checkpoint.stamp()}"
        _check_readable(self._path(recipe))
        if self._is_read_only() and not os.path.exists(self._path(recipe)):
            return compute()
        return self.get(recipe, make)["digest"].numpy().tobytes().hex()

    def _path(self, recipe: str) -> Path:
        return self._folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.pack"

    def _is_read_only(self) -> bool:
        return os.path.isdir(self._folder) and not os.access(self._folder, os.W_OK)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot keep packed weights in {self._folder}: {error.strerror}. "
                "Give --cache-dir a writable folder that this user owns, with room for the model."
            ) from error
