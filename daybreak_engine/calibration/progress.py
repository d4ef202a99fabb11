"""A run's results so far, in the cache folder, so that the same command goes on after an interruption."""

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

VERSION = 2  # Raise it when the method or these files change.
PART_BYTES = 256 << 20
T = TypeVar("T")


class CalibrationProgress:
    """Parts and streams are pack files, which have checksums. A JSON file lists those of finished layers."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._waiting = folder, dict[str, Tensor]()
        self._waiting_bytes = 0
        try:
            self._notes: dict[str, Any] = json.loads((folder / "notes.json").read_bytes())
        except (FileNotFoundError, ValueError):
            self._notes = {}
        self._parts: int = self._notes.get("parts", 0)

    def remember(self, key: str, make: Callable[[], T]) -> T:
        if key not in self._notes:
            self._write_notes({key: make()})
        value: T = self._notes[key]
        return value

    def resume(self, tokens: Tokens) -> tuple[int, Activations | None, dict[str, float]]:
        """How many layers are done, the stream after them, and their errors."""
        done = self._notes.get("layers", 0)
        saved = map_pack(self._stream_path(done))
        if saved is None or any(map_pack(self._part_path(n)) is None for n in range(self._parts)):
            self._parts = 0
            return 0, None, {}
        tensors = {name: tensor.clone() for name, tensor in saved.items()}
        topk_indices = tensors.pop("topk_indices", None)
        return done, Activations(tokens, list(tensors.values()), topk_indices), self._notes["errors"]

    def keep(self, tensors: Mapping[str, Tensor]) -> None:
        self._waiting |= tensors
        self._waiting_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting_bytes > PART_BYTES:
            self._flush()

    def commit(self, layers: int, stream: Activations, errors: Mapping[str, float]) -> None:
        self._flush()
        tensors = {str(number): part for number, part in enumerate(stream.residual)}
        tensors |= {} if stream.topk_indices is None else {"topk_indices": stream.topk_indices}
        write_pack(self._stream_path(layers), tensors.items())
        self._write_notes({"layers": layers, "parts": self._parts, "errors": errors})
        self._stream_path(layers - 1).unlink(missing_ok=True)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        self._flush()
        for path in map(self._part_path, range(self._parts)):
            if (part := map_pack(path)) is None:
                raise SetupError(f"{path} does not read back as written. Choose another --cache-dir.")
            yield from part.items()

    def _flush(self) -> None:
        if self._waiting:
            write_pack(self._part_path(self._parts), self._waiting.items())
            self._waiting, self._waiting_bytes, self._parts = {}, 0, self._parts + 1

    def _write_notes(self, changes: Mapping[str, Any]) -> None:
        self._notes |= changes
        with open(draft := self._folder / "notes.partial", "w", opener=private_opener) as file:
            json.dump(self._notes, file)
        draft.replace(self._folder / "notes.json")

    def _part_path(self, number: int) -> Path:
        return self._folder / f"part-{number}.pack"

    def _stream_path(self, layers: int) -> Path:
        return self._folder / f"stream-{layers}.pack"


@contextmanager
def open_progress(cache_dir: Path, recipe: object) -> Iterator[CalibrationProgress]:
    """It is deleted once the run has succeeded."""
    folder = cache_dir / PROGRESS_FOLDER / hashlib.sha256(repr((VERSION, recipe)).encode()).hexdigest()[:32]
    make_private_folder(folder)
    try:
        with FileLock(folder / "lock", timeout=0, mode=FILE_MODE):
            yield CalibrationProgress(folder)
            shutil.rmtree(folder)
    except Timeout:
        raise SetupError("The same quantization is running already. Wait for it, or stop it.") from None
