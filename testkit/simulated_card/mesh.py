"""Runs `daybreak serve` with a simulated card under each worker."""

import json
import os
import tempfile
from pathlib import Path

from testkit.mesh.processes import Mesh
from testkit.simulated_card.timeline import Step, StepLog

STEP_SECONDS = 0.01
_HERE = Path(__file__).parent


class SimulatedMesh(Mesh):
    """Runs a whole mesh whose workers each have a simulated card.

    `model` is a dense decoder, such as one from `testkit.checkpoints.minimal`, which also sets the bytes of a
    token's KV. Each rank allocates `kv_cache_bytes` of host memory. Every step takes `step_seconds`, whatever
    its batch.
    """

    def __init__(
        self,
        model: Path,
        *flags: object,
        kv_cache_bytes: int | str = "64M",
        step_seconds: float = STEP_SECONDS,
        **options: object,
    ) -> None:
        self._cards, self._step_seconds = tempfile.TemporaryDirectory(prefix="daybreak-cards-"), step_seconds
        super().__init__(
            *(model, "--device", "cuda"),  # The settings then take an accelerator's defaults.
            *("--threads", 1, "--kv-cache-memory-bytes", kv_cache_bytes),
            *("--cache-dir", Path(self._cards.name, "weights"), *flags),
            PYTHONPATH=os.pathsep.join(map(str, (_HERE / "site", _HERE.parents[1]))),
            SIMULATED_CARD=json.dumps([self._cards.name, step_seconds]),
            **options,
        )

    def __exit__(self, *_: object) -> None:
        with self._cards:
            super().__exit__()

    def steps(self, pid: int) -> list[Step]:
        """Return the steps so far of the card whose worker has this process id, as `services` gives it."""
        folder = Path(self._cards.name, str(pid))
        with StepLog(folder, len(list(folder.iterdir())), self._step_seconds) as log:
            return list(log.read())
