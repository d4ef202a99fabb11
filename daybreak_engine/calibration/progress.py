"""Saves a calibration's progress in the cache folder, so that the same command resumes an interrupted run."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from torch import Tensor

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, make_private_folder, private_opener
from daybreak_engine.calibration.layerwise import Activations, Tokens
from quant.cache import PROGRESS_FOLDER
from quant.pack_file import map_pack, write_pack

VERSION = 2  # Increase this when the calibration method or the format of these files changes.
PART_BYTES = 256 << 20
T = TypeVar("T")


class CalibrationProgress:
    """Saves a calibration's results on disk after each layer, so that an interrupted run can resume.

    The quantized tensors and the last finished layer's output activations go into files with checksums.
    `notes.json` records how many layers and tensor files are complete, so that the files of an unfinished
    layer are ignored.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._buffer = folder, dict[str, Tensor]()
        self._buffer_bytes = 0
        try:
            self._state: dict[str, Any] = json.loads((folder / "notes.json").read_bytes())
        except (FileNotFoundError, ValueError):
            self._state = {}
        self._parts: int = self._state.get("parts", 0)

    def get_or_compute(self, key: str, make: Callable[[], T]) -> T:
        """Return the JSON value saved under `key`. If there is none, compute it with `make` and save it."""
        if key not in self._state:
            self._write_state({key: make()})
        value: T = self._state[key]
        return value

    def resume(self, tokens: Tokens) -> tuple[int, Activations | None, dict[str, float]]:
        """Load what an interrupted calibration saved, so that it can continue on the sequences `tokens`.

        Return the number of finished layers, the last finished layer's output, and the relative output error
        of each matrix quantized so far. If nothing was saved or a file is damaged, return `(0, None, {})`, so
        that the run starts again.
        """
        done = self._state.get("layers", 0)
        saved = map_pack(self._activations_path(done))
        if saved is None or any(map_pack(self._part_path(n)) is None for n in range(self._parts)):
            self._parts = 0
            return 0, None, {}
        tensors = {name: tensor.clone() for name, tensor in saved.items()}
        topk_indices = tensors.pop("topk_indices", None)
        return done, Activations(tokens, list(tensors.values()), topk_indices), self._state["errors"]

    def save_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Store tensors for the output checkpoint. They survive an interruption only after `commit`."""
        self._buffer |= tensors
        self._buffer_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._buffer_bytes > PART_BYTES:
            self._flush()

    def commit(self, layers: int, activations: Activations, errors: Mapping[str, float]) -> None:
        """Record on disk that the first `layers` layers are calibrated, so that a later run can resume there.

        `activations` is the output of the last of those layers, and replaces the previous layer's saved
        output. `errors` has the relative output error of each matrix quantized so far. Tensors that
        `save_tensors` has buffered are written first.
        """
        self._flush()
        tensors = {str(number): part for number, part in enumerate(activations.residual)}
        tensors |= {} if activations.topk_indices is None else {"topk_indices": activations.topk_indices}
        write_pack(self._activations_path(layers), tensors.items())
        self._write_state({"layers": layers, "parts": self._parts, "errors": errors})
        self._activations_path(layers - 1).unlink(missing_ok=True)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and value of every saved tensor."""
        self._flush()
        for path in map(self._part_path, range(self._parts)):
            if (part := map_pack(path)) is None:
                raise SetupError(f"{path} does not read back as written. Choose another --cache-dir.")
            yield from part.items()

    def _flush(self) -> None:
        if self._buffer:
            write_pack(self._part_path(self._parts), self._buffer.items())
            self._buffer, self._buffer_bytes, self._parts = {}, 0, self._parts + 1

    def _write_state(self, changes: Mapping[str, Any]) -> None:
        self._state |= changes
        with open(temporary := self._folder / "notes.partial", "w", opener=private_opener) as file:
            json.dump(self._state, file)
        temporary.replace(self._folder / "notes.json")

    def _part_path(self, number: int) -> Path:
        return self._folder / f"part-{number}.pack"

    def _activations_path(self, layers: int) -> Path:
        return self._folder / f"stream-{layers}.pack"


@contextmanager
def open_progress(cache_dir: Path, recipe: object) -> Iterator[CalibrationProgress]:
    """Lock and yield a calibration's on-disk progress, which is empty unless an earlier run left some.

    `recipe` is any value whose `repr` identifies the run's model and options. The progress is deleted if the
    `with` block succeeds, and kept if the block raises. Raise SetupError if another process holds the lock.
    """
    folder = cache_dir / PROGRESS_FOLDER / hashlib.sha256(repr((VERSION, recipe)).encode()).hexdigest()[:32]
    make_private_folder(folder)
    try:
        with FileLock(folder / "lock", timeout=0, mode=FILE_MODE):
            yield CalibrationProgress(folder)
            shutil.rmtree(folder)
    except Timeout:
        raise SetupError("The same quantization is running already. Wait for it, or stop it.") from None
