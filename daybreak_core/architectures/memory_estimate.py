"""Checks that a model can fit in this host's memory and on its disks, before its weights are downloaded."""

import os
import shutil

from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.host.resources import memory_limit
from daybreak_core.hub.source import weight_bytes
from daybreak_core.settings import Settings

# Lower bounds, so that only a model that cannot fit is refused.
BYTES_PER_PARAMETER = {"w8a8": 1.0, "w4a16": 0.5, "w4a8": 0.5}


def check_resources(settings: Settings, model: Model) -> None:
    """Raise a SetupError if this host has too little memory or disk space for the model.

    This node's share of the loaded weights must fit in RAM, which is checked only if --device is `auto` or
    `cpu` and the role is not `vision`. If weights remain to be downloaded, the disks must have room for the
    download and the weight cache.
    """
    stored, to_download = weight_bytes(settings.model, model.commit)
    packed = _packed_bytes(settings, model, stored) // settings.nnodes
    # Memory is not checked for a vision service, which loads only the vision encoder, or for an accelerator,
    # whose memory only torch knows.
    runs_on_cpu = settings.device in ("auto", "cpu")
    if settings.role != "vision" and runs_on_cpu and packed > (memory := memory_limit()):
        raise SetupError(
            f"The weights of {model.name} need at least {_size(packed)} of memory, and this host has "
            f"{_size(memory)}. Choose a smaller model or a smaller --quantization (w4a16 is the smallest)."
        )
    if not to_download:  # The packed weights may be in their cache already.
        return
    cache = next(path for path in (settings.cache_dir, *settings.cache_dir.parents) if os.path.exists(path))
    if cache.stat().st_dev == model.folder.stat().st_dev:
        needs = [(model.folder, to_download + packed, "HF_HOME and --cache-dir")]
    else:
        needs = [(model.folder, to_download, "HF_HOME"), (cache, packed, "--cache-dir")]
    for folder, needed, setting in needs:
        if needed > (free := shutil.disk_usage(folder).free):
            raise SetupError(
                f"{model.name} needs {_size(needed)} on the disk of {folder}, which has {_size(free)} free. "
                f"Make room, or point {setting} at a larger disk."
            )


def _packed_bytes(settings: Settings, model: Model, stored: int) -> int:
    """Return a low estimate of the bytes that the weights take once they are loaded and quantized.

    `stored` is the checkpoint's size on disk, in bytes. A checkpoint that is not `is_quantized` is assumed to
    store 2 bytes per parameter, or 4 if its dtype is float32.
    """
    if model.is_quantized:
        return stored
    parameters = stored / (
        4 if (model.config.get("dtype") or model.config.get("torch_dtype")) == "float32" else 2
    )
    float_bytes = 4 if settings.dtype == "float32" else 2
    return int(parameters * BYTES_PER_PARAMETER.get(settings.quantization or "w8a8", float_bytes))


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
