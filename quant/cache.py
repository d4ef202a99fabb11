"""The cache folder: packed weights and checkpoint digests, each made once however many workers ask."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from mesh.errors import SetupError
from quant.checkpoint import Checkpoint
from quant.pack_file import map_pack, write_pack

log = logging.getLogger(__name__)

DIGEST_VERSION = 1


class WeightCache:
    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / "weights"

    def get(self, recipe: str, make: Callable[[], Iterable[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        """Map the tensors that `recipe` describes, making them first if there is no sound copy."""
        path = self._folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.pack"
        with self._explained():
            if (tensors := map_pack(path)) is not None:
                return tensors
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                # Another worker may have held the lock to make it.
                if (tensors := map_pack(path)) is not None:
                    return tensors
                if path.exists():
                    log.warning("%s is damaged or of another version, and is made again", path)
                write_pack(path, make())
            if (tensors := map_pack(path)) is None:
                raise SetupError(f"{path} does not read back as written. Choose another --cache-dir.")
            return tensors

    def content_digest(self, checkpoint: Checkpoint) -> str:
        """Remembered for as long as the files stay untouched, since it takes reading them all."""

        def compute() -> list[tuple[str, Tensor]]:
            log.info("Reading the checkpoint once, to identify it by its content")
            return [
                ("digest", torch.tensor(list(bytes.fromhex(checkpoint.content_digest())), dtype=torch.uint8))
            ]

        return (
            self.get(f"digest {DIGEST_VERSION} {checkpoint.stamp()}", compute)["digest"]
            .numpy()
            .tobytes()
            .hex()
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot keep packed weights in {self._folder}: {error.strerror}. "
                "Give --cache-dir a writable folder with room for the model."
            ) from error
