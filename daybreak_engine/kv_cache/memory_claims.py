"""Lets each CPU worker see how much memory the host's other workers will use, to size its own KV cache.

A KV cache on the CPU takes physical memory only as it fills, so the host's free memory does not show its
final size. Each worker therefore keeps a claim: a locked file in the cache folder, whose name gives the sizes
of the worker's weights and KV cache. The lock is released when the process exits, and works between
containers that share the folder.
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
    """Reads how much memory the host's other workers have reserved, and records this worker's reservation.

    A reservation, or claim, is a locked file whose name gives the sizes of a worker's weights and KV cache.
    Entering this context manager drops this process's earlier claim, takes a lock that all workers with this
    cache folder share, and sets `claimed_by_others`, in bytes. Call `claim` before leaving it, so that
    workers size their caches one at a time. If the cache folder cannot be used, the worker sees no claims and
    records none.
    """

    def __init__(self, cache_dir: Path, weights_id: str) -> None:
        """Use `cache_dir` for the files in which workers record their memory reservations.

        Workers with the same `weights_id` memory-map the same weight files, so those weights are counted
        once.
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
        """Tell the host's other workers the sizes of this worker's weights and of its requests' state.

        `pool_bytes` covers the KV cache and the sampler's rows. The record lasts until `owner` is
        garbage-collected, or this process enters another `MemoryClaims`.
        """
        name = f"{self._scope}_{self._weights_id}_{weight_bytes}_{pool_bytes}_{secrets.token_hex(4)}"
        with contextlib.suppress(OSError):
            file = open(self._folder / name, "xb", opener=private_opener)  # noqa: SIM115 (closed below)
            _own_claim.callback(weakref.finalize(owner, file.close))
            fcntl.flock(file, fcntl.LOCK_EX)

    def _read_claims(self) -> int:
        """Return the bytes that other running workers have reserved, and delete exited workers' records.

        Claims from another `memory_scope` are ignored. Weights that several workers share count once, and not
        at all if this worker shares them too.
        """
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
