"""Reads a safetensors checkpoint, sharded or not, one tensor at a time."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from daybreak_core.errors import SetupError

FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# A file is mapped again after this many bytes are read. Pages that were read stay resident in a mapping, but
# each new mapping costs a parse of the header.
REMAP_BYTES = 32 << 20


@dataclass(frozen=True)
class StoredTensor:
    """Says which file of a checkpoint holds a tensor, and the tensor's dtype and shape."""

    file: Path
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]


def _open(path: Path) -> safe_open:
    return safe_open(path, "pt")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise SetupError(f"The checkpoint lacks {path}. Fetch the model again.") from error
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is cut short or damaged ({error}). Fetch the model again.") from error


class Checkpoint:
    """Indexes the tensors of a checkpoint's safetensors files, and reads them on demand."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.folder = files, files[0].parent
        self._mapped: safe_open | None = None
        self._mapped_path, self._bytes_read = files[0], 0
        self.tensors: dict[str, StoredTensor] = {}
        for path in self.files:
            with _translate_errors(path), _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    if name in self.tensors:
                        raise SetupError(
                            f"{name} is in both {self.tensors[name].file} and {path}. Remove one."
                        )
                    view = file.get_slice(name)
                    self.tensors[name] = StoredTensor(path, view.get_dtype(), tuple(view.get_shape()))

    def read(self, name: str, index: int | None = None) -> Tensor:
        """Read a tensor, or only the slice at `index` along its first dimension."""
        path = self.tensors[name].file
        with _translate_errors(path):
            if self._mapped is None or self._mapped_path != path or self._bytes_read > REMAP_BYTES:
                self._mapped, self._mapped_path, self._bytes_read = _open(path), path, 0
            file = self._mapped
            tensor: Tensor = file.get_tensor(name) if index is None else file.get_slice(name)[index]
        self._bytes_read += tensor.nbytes
        return tensor

    def stamp(self) -> str:
        """Hash the files' paths, sizes, times and inodes, to detect changes without reading the files."""
        stats = [(str(path.resolve()), os.stat(path)) for path in self.files]
        facts = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for path, s in stats]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def content_digest(self) -> str:
        """Return the SHA-256 of all tensors in name order. It does not depend on file paths or sharding.

        Every tensor is read, and its name, dtype and shape are hashed along with its data.
        """
        digest = hashlib.sha256()
        for name, stored in sorted(self.tensors.items()):
            digest.update(json.dumps([name, stored.dtype, stored.shape]).encode())
            digest.update(self.read(name).reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
