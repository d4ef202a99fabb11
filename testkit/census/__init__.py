"""Counts the live Python objects of a server's processes by type, to find leaks too small to show in memory.

`site/sitecustomize.py` does the counting, in each process that starts with `Census.variables`.
"""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from testkit.mesh.processes import eventually


class Census:
    """Asks processes for their object counts, through files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.variables = {"PYTHONPATH": os.fspath(Path(__file__).parent / "site"), "CENSUS": str(folder)}

    def take(self, pids: Mapping[str, int]) -> Counter[tuple[str, str]]:
        """Return the number of objects for each (process name, type), given the processes' ids by name.

        Only objects that the garbage collector tracks are counted, which leaves out numbers, bytes and NumPy
        arrays, but not the objects that own them.
        """
        counts = Counter[tuple[str, str]]()
        for pid in pids.values():
            (self._folder / f"{pid}.wanted").touch()
        for name, pid in pids.items():
            eventually((answer := self._folder / f"{pid}.json").exists)
            counts.update({(name, kind): count for kind, count in json.loads(answer.read_text()).items()})
            answer.unlink()
        return counts
