"""Inspects and evicts the page cache of a file that this process maps."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import psutil

LIBC = ctypes.CDLL(None, use_errno=True)


class MappedFile:
    """Represents a memory-mapped file of this process, which may have no name on disk."""

    def __init__(self, folder):
        """Find the only file in `folder` that this process maps."""
        areas = psutil.Process().memory_maps(grouped=False)
        (area,) = (area for area in areas if area.path.startswith(f"{folder}/"))
        self._start, end = (int(address, 16) for address in area.addr.split("-"))
        self.size = end - self._start
        links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
        self._descriptor = next(int(link.name) for link in links if link.readlink().parent == folder)

    @property
    def reserved_bytes(self):
        return os.fstat(self._descriptor).st_blocks * 512

    def evict(self):
        os.fsync(self._descriptor)
        self._call(LIBC.madvise, mmap.MADV_DONTNEED)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def resident_bytes(self):
        flags = np.zeros(self.size // mmap.PAGESIZE, np.uint8)
        self._call(LIBC.mincore, ctypes.c_void_p(flags.ctypes.data))
        return int((flags & 1).sum()) * mmap.PAGESIZE

    def _call(self, function, argument):
        if function(ctypes.c_void_p(self._start), ctypes.c_size_t(self.size), argument):
            raise OSError(ctypes.get_errno(), function.__name__)
