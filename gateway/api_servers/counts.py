"""Keeps counts that a gateway's processes add to together, such as a tenant's open requests.

Each process adds to a cell of its own in shared memory, and a reader sums the cells. So neither needs a lock
or a message, and what a dead process had added can be taken out exactly.
"""

import fcntl
import hashlib
import mmap
import os
import random
from collections.abc import Callable
from itertools import chain

# How many counts can be in use at once. Memory is spent only on the rows that have been used.
MAX_ROWS = 16_384
_DIGEST_BYTES, _CELL_BYTES = 16, 8
_CELLS_START = _CELL_BYTES + MAX_ROWS * _DIGEST_BYTES


class Count:
    """Counts something in a gateway that is one process. The value is `total`."""

    def __init__(self) -> None:
        self._total = 0

    @property
    def total(self) -> int:
        return self._total

    def add(self, amount: int) -> None:
        self._total += amount


# Returns the count of the given name. Its user must take out all that it added before dropping the count.
OpenCount = Callable[[str], Count]


def local_count(name: str) -> Count:
    """Return a new count, which no other process shares."""
    return Count()


class _SharedCount(Count):
    """Counts in one row of a `CountTable`, and keeps the row from being reused while it exists."""

    def __init__(self, values: memoryview, users: memoryview, process: int) -> None:
        self._values, self._users, self._process = values, users, process
        users[process] += 1

    def __del__(self) -> None:
        self._users[self._process] -= 1

    @property
    def total(self) -> int:
        return sum(self._values)

    def add(self, amount: int) -> None:
        self._values[self._process] += amount


class CountTable:
    """Maps names to counts in a memory file that the coordinator creates and its API servers inherit.

    The file holds the number of used rows, then each row's digest of its name, and then two arrays for each
    process: what the process has added to each row, and how many of its `Count` objects use each row.
    """

    def __init__(self, fd: int, num_processes: int) -> None:
        """Map the file `fd`, which is empty if no process has mapped it yet."""
        self.fd = fd
        size = _CELLS_START + num_processes * 2 * MAX_ROWS * _CELL_BYTES
        os.ftruncate(fd, size)
        self._memory = mmap.mmap(fd, size)
        self._num_rows = memoryview(self._memory)[:_CELL_BYTES].cast("q")
        self._cells = memoryview(self._memory)[_CELLS_START:].cast("q")

    def open(self, process: int, name: str) -> Count:
        """Return the count called `name`, for the API server with the index `process`.

        If MAX_ROWS other counts are in use, the result counts for this process alone.
        """
        digest = hashlib.blake2b(name.encode(), digest_size=_DIGEST_BYTES).digest()
        fcntl.lockf(self.fd, fcntl.LOCK_EX)  # The kernel releases it if this process dies.
        try:
            if (row := self._find(digest)) is None:
                if (row := self._free_row()) is None:
                    return Count()
                start = _CELL_BYTES + row * _DIGEST_BYTES
                self._memory[start : start + _DIGEST_BYTES] = digest
            return _SharedCount(self._cells[row :: 2 * MAX_ROWS], self._users(row), process)
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def clear(self, process: int) -> None:
        """Take all that a process has added out of every count. Call this only once the process has ended."""
        num_rows = self._num_rows[0]
        for start in (2 * process * MAX_ROWS, (2 * process + 1) * MAX_ROWS):
            self._cells[start : start + num_rows] = memoryview(bytes(num_rows * _CELL_BYTES)).cast("q")

    def _users(self, row: int) -> memoryview:
        return self._cells[MAX_ROWS + row :: 2 * MAX_ROWS]

    def _find(self, digest: bytes) -> int | None:
        offset = self._memory.find(digest, _CELL_BYTES, _CELL_BYTES + self._num_rows[0] * _DIGEST_BYTES)
        return None if offset < 0 else (offset - _CELL_BYTES) // _DIGEST_BYTES

    def _free_row(self) -> int | None:
        """Return a row that has never been used, or else one that nobody uses now, or else None."""
        if (row := self._num_rows[0]) < MAX_ROWS:
            self._num_rows[0] += 1
            return row
        first = random.randrange(MAX_ROWS)  # From a fixed start, every search would pass the same busy rows.
        return next(
            (row for row in chain(range(first, MAX_ROWS), range(first)) if not any(self._users(row))), None
        )
