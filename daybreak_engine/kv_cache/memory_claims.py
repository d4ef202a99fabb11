"""Lets the workers on one host see how much memory the others' weights and KV pools may grow to.

A CPU pool is committed only as it fills, so the host's free memory does not show it. Each worker
therefore keeps a locked file in the cache folder, whose name gives its sizes. The lock ends with the
process, and works between containers that share the folder.
"""

import contextlib
import fcntl
import logging
import secrets
import weakref
from pathlib import Path
from typing import Self

from filelock import FileLock

from daybreak_core.host.private_files import FILE_MODE, make_private_folder, private_opener
from daybreak_core.host.resources import memory_scope

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 10

# Holds this process's one claim. A tool that loads models in turn replaces the claim each time.
_own_claim = contextlib.ExitStack()


class MemoryClaims:
    """Reads the memory claims of the host's other workers, and records this worker's own.

    It is a context manager that holds a host-wide lock, so that workers read and then claim one at a time. If
    the folder cannot be used, the worker sees no claims and leaves none.
    """

    def __init__(self, cache_dir: Path, weights_id: str) -> None:
        """Prepare to claim in `cache_dir`.

        Workers with the same `weights_id` map the same weight files, which therefore count once.
        """
        self._folder, self._scope, self._weights_id = cache_dir / "memory", memory_scope(), weights_id
        self._lock = FileLock(self._folder / "lock", LOCK_TIMEOUT_SECONDS, FILE_MODE)
        self.claimed_by_others = 0

    def __enter__(self) -> Self:
        _own_claim.close()
        try:
            make_private_folder(self._folder)
            self._lock.acquire()
            self.claimed_by_others = self._read_claims()
        except OSError as error:
            log.debug("Cannot read the other workers' memory claims: %s", error)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def claim(self, owner: object, weight_bytes: int, pool_bytes: int) -> None:
        """Record these sizes for as long as `owner` lives, or until this process claims again."""
        name = f"{self._scope}_{self._weights_id}_{weight_bytes}_{pool_bytes}_{secrets.token_hex(4)}"
        with contextlib.suppress(OSError):
            file = open(self._folder / name, "xb", opener=private_opener)  # noqa: SIM115 (closed below)
            _own_claim.callback(weakref.finalize(owner, file.close))
            fcntl.flock(file, fcntl.LOCK_EX)

    def _read_claims(self) -> int:
        """Return the bytes that other live workers have claimed, and delete the claims of dead ones."""
        pools, weights = 0, {}
        for path in self._folder.glob("*_*_*_*_*"):
            scope, weights_id, weight_bytes, pool_bytes, _ = path.name.split("_", 4)
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if scope == self._scope:
                        pools += int(pool_bytes)
                        weights[weights_id] = int(weight_bytes)
                else:  # Nobody holds the lock, so the claim's worker has exited.
                    path.unlink()
        weights.pop(self._weights_id, None)
        return pools + sum(weights.values())
