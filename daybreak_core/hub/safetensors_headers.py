"""Reads the dtypes and shapes of a model's tensors, without downloading the weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import safe_open

from daybreak_core.errors import SetupError
from daybreak_core.hub.source import (
    check_safetensors,
    has_no_weights,
    missing_weights,
    stored_model,
    weight_files,
)

TensorHeader = tuple[str, tuple[int, ...]]  # The dtype, as safetensors names it, and the shape.
CONCURRENT_FILES = 8
MAX_HEADER_BYTES = 100_000_000  # The same limit as in the safetensors library.


def read_headers(model: str, revision: str | None = None) -> dict[str, TensorHeader] | None:
    """Return each tensor's dtype and shape by name, or None for a folder that holds no weights.

    For a remote model, this downloads the config and tokenizer files, and reads just the header of each
    weight file that is not cached.
    """
    if has_no_weights(model):
        return None
    folder, missing = missing_weights(model, revision)
    files = weight_files(folder)

    def read(path: Path) -> dict[str, TensorHeader]:
        if path.name in missing:
            return _fetch_header(model, path)
        check_safetensors(path)
        with safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            return {name: (view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}

    headers: dict[str, TensorHeader] = {}
    with ThreadPoolExecutor(CONCURRENT_FILES) as threads:
        for path, found in zip(files, threads.map(read, files), strict=True):
            if twice := headers.keys() & found.keys():
                raise SetupError(f"{min(twice)} is in both {path.name} and an earlier file. Remove one.")
            headers |= found
    return headers


def _fetch_header(model: str, path: Path) -> dict[str, TensorHeader]:
    if not (stored := stored_model(model)):
        from daybreak_core.hub import huggingface

        return huggingface.read_header(model, path.name, path.parent.name)
    length = int.from_bytes(stored.read(path.name, 0, 8), "little")
    try:
        tensors = json.loads(stored.read(path.name, 8, 8 + length) if length <= MAX_HEADER_BYTES else b"")
        tensors.pop("__metadata__", None)
        return {name: (entry["dtype"], tuple(entry["shape"])) for name, entry in tensors.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f"{model}/{path.name} has no safetensors header. Upload it again.") from None
