"""Implements the weight cache's file format (a "pack file"), which is written once and then memory-mapped.

A file holds the tensors, each on a 64-byte boundary, then a JSON index of [dtype, shape, offset] by name,
then a footer. The footer holds the index's length, an XXH3 checksum of the tensors and the index, the format
version and the magic bytes.
"""

import contextlib
import json
import math
import mmap
import os
import struct
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch
import xxhash
from torch import Tensor

from daybreak_core.host.private_files import FILE_MODE

VERSION = 1
MAGIC = b"DAYBREAK"
FOOTER = struct.Struct("<QQI8s")
ALIGNMENT = 64
# Writing whole huge pages lets the kernel cache the file in huge pages, which reduces TLB misses.
WRITE_BYTES = 2 << 20


def write_pack(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors to a weight cache file, atomically. The caller must be the only writer."""
    checksum, index, size = xxhash.xxh3_64(), {}, 0
    with _atomic_write(path) as file:
        pending = bytearray()
        for name, tensor in tensors:
            index[name] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), size]
            size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
            for piece in _pieces(tensor):
                pending += piece
                if len(pending) >= WRITE_BYTES:
                    checksum.update(ready := pending[:WRITE_BYTES])
                    file.write(ready)
                    del pending[:WRITE_BYTES]
            del tensor  # Free this tensor before the iterator makes the next.
        listing = json.dumps(index).encode()
        checksum.update(pending + listing)
        file.write(pending + listing + FOOTER.pack(len(listing), checksum.intdigest(), VERSION, MAGIC))


def _pieces(tensor: Tensor) -> Iterator[memoryview | bytes]:
    """Yield a tensor's bytes in chunks, followed by its alignment padding."""
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
    yield from (data[start : start + WRITE_BYTES] for start in range(0, len(data), WRITE_BYTES))
    yield bytes(-len(data) % ALIGNMENT)


@contextlib.contextmanager
def _atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing that appears at `path` only when the `with` block succeeds.

    Where the system has O_TMPFILE, the file has no name until then, so a killed writer leaves nothing behind.
    """
    partial = path.with_suffix(".partial")
    try:
        try:
            descriptor, nameless = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, FILE_MODE), True
        except (AttributeError, OSError):
            descriptor, nameless = os.open(partial, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, FILE_MODE), False
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if nameless:
                partial.unlink(missing_ok=True)
                # With a `src_dir_fd`, unused for an absolute path, Python calls linkat and follows the link.
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def map_pack(path: Path) -> dict[str, Tensor] | None:
    """Memory-map a weight cache file read-only, and return its tensors by name.

    Returns None if the file is missing, damaged or of another format version.
    """
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        listing_bytes, checksum, version, magic = FOOTER.unpack(mapping[-FOOTER.size :])
    except (FileNotFoundError, ValueError, struct.error):
        return None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    body = memoryview(mapping)[: -FOOTER.size]
    if (magic, version) != (MAGIC, VERSION) or xxhash.xxh3_64_intdigest(body) != checksum:
        return None
    try:
        index = json.loads(bytes(body[-listing_bytes:]))
    except ValueError:
        return None
    with warnings.catch_warnings(action="ignore"):  # torch warns that it cannot mark a tensor read-only.
        return {
            name: torch.frombuffer(body, dtype=getattr(torch, dtype), count=math.prod(shape), offset=at).view(
                shape
            )
            for name, (dtype, shape, at) in index.items()
        }
