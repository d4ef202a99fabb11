"""Writes checkpoints in the compressed-tensors format: the tensors, their config and the whole folder."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from daybreak_core.host.private_files import FILE_MODE, FOLDER_MODE
from daybreak_core.hub.manifest import MANIFEST, MANIFEST_VERSION, SUBFOLDERS_KEY
from quant.schemes import QuantizedMatrix, WeightFormat

SHARD_BYTES = 2 << 30
# compressed-tensors forbids unknown keys in a scheme, so with this one transformers raises an error that
# quotes the key and its value. An unknown `quant_method` would only make it warn and read codes as floats.
REFUSAL_KEY = "not_loadable_by_transformers"
ROUTED_EXPERTS = r".*\.experts\.\d+\..*"


def _is_packed(format: WeightFormat) -> bool:
    return (format.bits, format.activation_bits) != (8, 8)


def tensors_of(name: str, matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Convert the quantized matrix `name` into the tensors that a compressed-tensors checkpoint stores.

    The result maps tensor names, such as `<name>_packed` and `<name>_scale`, to the tensors.
    """
    codes, scales = matrix.codes.contiguous(), {f"{name}_scale": matrix.scales.bfloat16().contiguous()}
    if not _is_packed(matrix.format):
        return {name: codes, **scales}
    if matrix.format.bits == 8:
        octets = codes.view(torch.uint8) ^ 0x80
    else:
        nibbles = (codes + 8).view(torch.uint8)
        octets = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return {f"{name}_packed": octets.view(torch.int32), f"{name}_shape": torch.tensor(codes.shape), **scales}


def stored_bytes(name: str, outputs: int, inputs: int, format: WeightFormat) -> int:
    """Return an upper bound on a quantized matrix's bytes on disk, including its header and index entries."""
    return outputs * (inputs * format.bits // 8 + inputs // format.group * 2) + 3 * listing_bytes(name)


def listing_bytes(name: str) -> int:
    """Return an upper bound on the bytes that one tensor adds to the safetensors header and the index."""
    return 2 * len(name) + 170


def make_quantization_config(
    formats: Mapping[str, WeightFormat], floats: Iterable[str], usual_bits: int, misreading: str | None
) -> dict[str, Any]:
    """Return the compressed-tensors `quantization_config` for a checkpoint's config.json.

    `formats` has the format of each quantized matrix, and `floats` names the unquantized matrices. Matrices
    of `usual_bits` bits, except the embeddings and the LM head, are targeted by the class `Linear`, and the
    others by name. `misreading`, if given, explains why transformers would load this checkpoint incorrectly.
    It is written into the config under a key that makes transformers raise an error instead.
    """
    kinds: defaultdict[tuple[bool, int, int], list[str]] = defaultdict(list)
    rotations: defaultdict[int, list[str]] = defaultdict(list)
    for name, format in formats.items():
        module = name.removesuffix(".weight")
        is_usual = format.bits == usual_bits and not module.endswith(("embed_tokens", "lm_head"))
        kinds[is_usual, format.bits, format.activation_bits].append(module)
        rotations[format.rotation].append(module)
    # With `dequantize=True`, transformers unpacks every dense matrix by the first group that has no pattern
    # for experts. Reading 8-bit codes as 4-bit ones would succeed, and the reverse fails, so 8 bits go first.
    names_experts = len(kinds) > 1 and any(re.match(ROUTED_EXPERTS, name) for name in formats)
    usual = ["Linear", f"re:{ROUTED_EXPERTS}"] if names_experts else ["Linear"]
    groups = [
        _scheme(formats[f"{modules[0]}.weight"], usual if is_usual else modules)
        for (is_usual, *_), modules in sorted(kinds.items())
    ]
    if misreading:
        groups[0][REFUSAL_KEY] = misreading
    transforms = {
        f"hadamard_{block}": _transform(block, names) for block, names in rotations.items() if block
    }
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(name.removesuffix(".weight") for name in floats),
        "transform_config": {"config_groups": transforms} if transforms else {},
    }


def _scheme(format: WeightFormat, targets: Sequence[str]) -> dict[str, Any]:
    integers = {"type": "int", "symmetric": True}
    grouping = (
        {"strategy": "group", "group_size": format.group} if format.bits == 4 else {"strategy": "channel"}
    )
    per_token = integers | {"num_bits": 8, "strategy": "token", "dynamic": True}
    return {
        "format": "pack-quantized" if _is_packed(format) else "int-quantized",
        "targets": targets,
        "weights": integers | {"num_bits": format.bits, "dynamic": False} | grouping,
        "input_activations": per_token if format.activation_bits == 8 else None,
    }


def _transform(block: int, modules: Sequence[str]) -> dict[str, Any]:
    return {
        "type": "hadamard",
        "head_dim": block,
        "apply": [
            {"targets": modules, "location": "input"},
            {"targets": modules, "location": "weight_input", "inverse": True},
        ],
    }


def write_folder(
    out: Path,
    tensors: Iterable[tuple[str, Tensor]],
    config: Mapping[str, Any],
    companions: Mapping[str, Path],
    facts: Mapping[str, Any],
    is_private: bool,
) -> None:
    """Write a checkpoint to the folder `out` atomically: tensors, config.json, other files and a manifest.

    `companions` maps paths within `out` to files to copy, such as the tokenizer's. `facts` is extra metadata
    for the manifest, which lists each file's SHA-256. An existing `out` must be empty, and keeps its
    permissions. A new one is accessible only to its owner if `is_private`, and otherwise follows the umask. A
    partial folder that a killed writer left is removed.
    """
    partial, lock = (out.with_name(f".{out.name}.{suffix}") for suffix in ("partial", "lock"))
    with FileLock(lock, mode=FILE_MODE):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(FOLDER_MODE if is_private else 0o777)
        try:
            if out.exists():
                shutil.copymode(out, partial)
            _write_shards(partial, tensors)
            for name, path in companions.items():
                (partial / name).parent.mkdir(stat.S_IMODE(partial.stat().st_mode), exist_ok=True)
                shutil.copyfile(path, partial / name)
            _write_json(partial / "config.json", config)
            hashes = {
                path: _sync_and_hash(path, partial) for path in sorted(partial.rglob("*")) if path.is_file()
            }
            files = {path.name: digest for path, digest in hashes.items() if path.parent == partial}
            manifest = {"version": MANIFEST_VERSION, **facts, "sha256": files}
            if nested := [path for path in hashes if path.parent != partial]:
                manifest[SUBFOLDERS_KEY] = {
                    path.relative_to(partial).as_posix(): hashes[path] for path in nested
                }
            _write_json(partial / MANIFEST, manifest)
            _sync_and_hash(partial / MANIFEST, partial)
            partial.rename(out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(tensors)):
        try:
            save_file(shard, folder / str(number), metadata={"format": "pt"})
        except SafetensorError as error:  # Such as for a full disk.
            raise OSError(str(error)) from error
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    _write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
    )


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _sync_and_hash(path: Path, folder: Path) -> str:
    """Give a file the read and write permissions of `folder`, flush it to disk, and return its SHA-256."""
    path.chmod(folder.stat().st_mode & 0o666)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()
