"""Checks `--latent-pool-dir`, and creates the file in it to which sparse attention's latent KV is mapped.

The file is memory-mapped, and a failed write to a mapping kills the process with SIGBUS. So all of its space
is reserved at start-up.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import psutil

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import make_private_folder
from daybreak_core.settings import Settings

log = logging.getLogger(__name__)

# File systems on which overwriting reserved space may need new space, and so may still fail.
UNRESERVED = (
    "btrfs",
    "zfs",
    "bcachefs",
    "f2fs",
    "nilfs2",
    "nfs",
    "cifs",
    "smb",
    "ceph",
    "9p",
    "virtiofs",
    "fuse",
)
IN_MEMORY = ("tmpfs", "ramfs")


def check_latent_dir(settings: Settings, model: Model) -> None:
    """Raise SetupError if --latent-pool-dir is set, but the backend, model or file system cannot use it.

    The folder is created if it is missing.
    """
    folder = settings.latent_pool_dir
    if folder is None:
        return
    if settings.device not in ("auto", "cpu") or settings.backend not in (None, "cpu"):
        other = f"the {settings.backend} backend" if settings.backend else f"--device {settings.device}"
        raise SetupError(f"--latent-pool-dir is for the cpu backend, not for {other}. Leave it out.")
    if not any(state.is_selected for state in model.architecture.state.paged):
        raise SetupError(
            f"--latent-pool-dir is for models with sparse attention, and {model.name} ({model.family}) "
            "would read the whole file at every step. Leave it out."
        )
    if not hasattr(os, "posix_fallocate"):
        raise SetupError("--latent-pool-dir needs Linux, to reserve the file's space. Leave it out.")
    with _explained(folder):
        make_private_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    if (kind := _file_system(folder)).startswith(UNRESERVED):
        raise SetupError(
            f"--latent-pool-dir {folder} is on {kind}, where reserved space does not keep a full disk from "
            "killing the worker. Choose a folder on a local ext4 or XFS disk."
        )


def free_bytes(folder: Path) -> int:
    with _explained(folder):
        return shutil.disk_usage(folder).free


def reserve_file(folder: Path, size: int) -> IO[bytes]:
    """Create a file in `folder` with `size` bytes allocated.

    The file has no name, so its space is freed when the process exits, even after a crash. Raise SetupError
    if the space cannot be reserved.
    """
    # Check first, because a failing allocation would fill the disk for a moment.
    if size > (free := free_bytes(folder)):
        raise SetupError(
            f"The latent pool needs {size} bytes in --latent-pool-dir {folder}, which has {free} free. "
            "Make room, or lower --kv-cache-memory-bytes."
        )
    if (kind := _file_system(folder)) in IN_MEMORY:
        log.warning("--latent-pool-dir %s is on %s, which is memory itself. Use a disk.", folder, kind)
    with _explained(folder):
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (the caller keeps it)
        os.posix_fallocate(file.fileno(), 0, size)
    log.info("The latent pool is a file of %.0f MB in %s", size / 1e6, folder)
    return file


def _file_system(folder: Path) -> str:
    """Return the type of the file system that holds `folder`, or "" if no mount contains it.

    If several file systems are mounted at the same path, the last one mounted is used.
    """
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    """Re-raise an OSError from the enclosed code as a SetupError that tells how to fix --latent-pool-dir."""
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"Cannot keep the latent pool in {folder}: {error.strerror}. "
            "Give --latent-pool-dir a writable folder with room, or lower --kv-cache-memory-bytes."
        ) from error
