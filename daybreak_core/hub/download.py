"""Downloads one file from the Hugging Face hub, and fails when the download stops making progress.

huggingface_hub has no such timeout: hf_xet waits for many minutes, and some HTTP failures are retried for
ever.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _xet
from huggingface_hub.utils.tqdm import tqdm

from daybreak_core.hub.remote_calls import start_call

# A little more than the library's own six tries of an HTTP transfer, after which it deletes its partial file.
WEIGHTS_STALL_SECONDS = 70.0
# A server that ignores Range makes every retry start from the first byte.
MAX_RESTARTS = 5
POLL_SECONDS = 0.5
CLEANUP_SECONDS = 2.0


@dataclass
class _Progress:
    """Counts the bytes and restarts that the download's thread reports, and can abort that thread."""

    received: float = 0
    restarts: int = 0
    is_abandoned: bool = False

    def record(self, count: float) -> None:
        if self.is_abandoned:
            raise TimeoutError("the download was abandoned")
        self.received += max(count, 0)
        self.restarts += count < 0  # The library reports a negative count when it discards bytes.
        if self.restarts > MAX_RESTARTS:
            raise ConnectionError("the connection keeps breaking, and the server cannot resume a download")


def cache_entry(model: str) -> Path:
    """Return the folder of the hub's cache that holds all of the model's revisions."""
    return Path(constants.HF_HUB_CACHE) / "--".join(("models", *model.split("/")))


def download_file(model: str, name: str, revision: str | None, stall_seconds: float) -> Path:
    """Download one file and return its path in the cache.

    `revision` is a branch, tag or commit, and None means the default branch. Raises TimeoutError after
    `stall_seconds` in which no download of this model's files, by any process, has made progress. That also
    aborts this process's other Xet downloads.
    """
    progress = _Progress()

    class ReportingBar(tqdm):
        """Serves as huggingface_hub's progress bar, and forwards each byte count to the stall detector.

        The library updates the bar even when it is hidden, and for Xet downloads too.
        """

        def update(self, n: float | None = 1) -> None:
            progress.record(n or 0)
            super().update(n)

    # By default an HTTP transfer reports once in 10 MiB, which on a slow link would look like a stall.
    constants.DOWNLOAD_CHUNK_SIZE = None  # type: ignore[assignment]
    download = partial(
        huggingface_hub.hf_hub_download, model, name, revision=revision, tqdm_class=ReportingBar
    )
    call = start_call(download)
    received, modified, deadline = 0.0, _partial_files(model), time.monotonic() + stall_seconds
    while not wait([call], POLL_SECONDS).done:
        # A process that waits for another's download of the file sees only the partial file. Xet writes it in
        # large bursts, so the process that receives the bytes touches it.
        if is_receiving := progress.received > received:
            received = progress.received
            _touch(_partial_files(model))
        previous, modified = modified, _partial_files(model)
        if is_receiving or modified.items() - previous.items():
            deadline = time.monotonic() + stall_seconds
        elif time.monotonic() > deadline:
            progress.is_abandoned = True
            _xet.abort_xet_session()  # type: ignore[no-untyped-call]
            wait([call], CLEANUP_SECONDS)
            raise TimeoutError(f"{name} timed out after {stall_seconds:g} s with no progress")
    return Path(call.result())


def _partial_files(model: str) -> dict[Path, int]:
    """Return the model's partly downloaded files in the hub's cache, with their modification times.

    This includes the files that other processes are downloading.
    """
    times = {}
    with contextlib.suppress(OSError):  # A download may finish during the loop.
        for path in (cache_entry(model) / "blobs").glob("*.incomplete"):
            times[path] = path.stat().st_mtime_ns
    return times


def _touch(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.utime(path)
