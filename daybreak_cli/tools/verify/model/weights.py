"""Checks a checkpoint for corruption, which a reference that reads the same files cannot reveal."""

import contextlib
import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from daybreak_cli.tools.verify.model.golden import layer_of
from daybreak_cli.tools.verify.report import VerifyStage
from daybreak_core.hub.hashes import sha256_of
from daybreak_core.hub.manifest import MANIFEST, listed_hashes
from daybreak_engine.weights.sources import abbreviate_names
from quant.checkpoint import FLOAT_TYPES, Checkpoint

MAX_MAGNITUDE = torch.finfo(torch.float16).max  # Trained weights stay far below this. Corrupt bytes do not.
HOLE_BYTES = 4096  # The size of a file system block, which reads as zeros if it was never written.
WEIGHTS = (".weight", ".weight_packed", ".qweight")  # Biases, zero points and indices may be all zeros.
# A matrix's median magnitude may be this many times that of the same matrix in the median layer. The
# magnitude is measured on the first `SAMPLED_VALUES` values.
MAX_MAGNITUDE_RATIO, SAMPLED_VALUES = 30, 1 << 16


def check_weights(stage: VerifyStage, checkpoint: Checkpoint, expected: Mapping[str, str]) -> dict[str, str]:
    """Check a checkpoint's checksums and the plausibility of its values. Return each tensor's SHA-256.

    `expected` maps tensor names to the SHA-256 that a `--golden` file recorded, or is empty. A checksum that
    differs fails. NaN or infinity always fails. So does a huge value, a run of zeros, or a matrix with far
    larger values than in other layers, unless checksums show that the checkpoint is intact: those three are
    then only noted.
    """
    digests, magnitudes, non_finite, implausible = {}, {}, [], []
    for name, stored in checkpoint.tensors.items():
        tensor = checkpoint.read(name).reshape(-1)
        digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest()
        if stored.dtype in FLOAT_TYPES and len(tensor):
            peak = torch.stack(tensor.aminmax()).float().abs().max()
            if not peak.isfinite():
                non_finite.append(name)
            elif peak > MAX_MAGNITUDE:
                implausible.append(f"{name} reaches {peak:.1e}")
            elif len(stored.shape) == 2 and name.endswith(WEIGHTS):
                magnitudes[name] = float(tensor[:SAMPLED_VALUES].float().abs().median())
        if (name.endswith(WEIGHTS) or (stored.dtype in FLOAT_TYPES and stored.shape[1:])) and len(tensor):
            # Only a layer's matrices must have no zero block. An embedding table may have unused rows.
            is_dense = len(stored.shape) > 1 and layer_of(name) is not None
            values = tensor if stored.dtype in FLOAT_TYPES else tensor.view(torch.uint8)
            if _has_zeros(values, HOLE_BYTES if is_dense else tensor.nbytes):
                implausible.append(f"{name} has a run of zeros")
    implausible += _out_of_scale(magnitudes)

    is_verified = _check_files(stage, checkpoint)
    if expected:
        changed = [name for name in {**expected, **digests} if expected.get(name) != digests.get(name)]
        finding = (
            f"not those of the golden file: {abbreviate_names(changed)}"
            if changed
            else "as in the golden file"
        )
        is_verified |= stage.check("tensors", not changed, finding)
    elif not stage.checks:
        stage.skip(
            "checksums",
            "there are none, so damage that leaves plausible values passes. Give --golden",
            required=False,
        )
    if non_finite:
        stage.check(
            "values", False, f"NaN or infinity in {abbreviate_names(non_finite)}. Fetch the model again"
        )
    elif implausible and is_verified:
        stage.note("values", f"unusual, but as published: {abbreviate_names(implausible)}")
    elif implausible:
        stage.check(
            "values",
            False,
            f"{abbreviate_names(implausible)}. Fetch the model again, or vouch for it in {MANIFEST}",
        )
    else:
        stage.check("values", True, f"{len(digests):,} tensors are finite and plausible")
    return digests


def _has_zeros(values: Tensor, size: int) -> bool:
    """Return whether `values` seems to have a hole of `size` zero bytes, as an unwritten disk block leaves.

    The test looks for an aligned run of zeros of half that size, which every such hole contains. A shorter
    hole may therefore count too, as does a smaller tensor that is all zeros.
    """
    run = min(max(size // 2 // values.itemsize, 1), len(values))
    runs = values[: len(values) // run * run].view(-1, run)
    return not runs[runs[:, 0] == 0].any(dim=1).all()


def _out_of_scale(magnitudes: Mapping[str, float]) -> list[str]:
    """Describe each matrix whose median magnitude far exceeds that of the same matrix in other layers.

    Unusually small matrices are accepted, since the weights of an expert that training never selects decay.
    """
    kinds: defaultdict[str, list[str]] = defaultdict(list)
    for name in magnitudes:
        kinds[re.sub(r"\.\d+\.", ".", name) if layer_of(name) is not None else name].append(name)
    found = []
    for names in kinds.values():
        typical = statistics.median_low(magnitudes[name] for name in names)
        found += [
            f"{name} is {magnitudes[name] / typical:,.0f} times as large as in other layers"
            for name in names
            if magnitudes[name] > MAX_MAGNITUDE_RATIO * typical > 0
        ]
    return found


def _check_files(stage: VerifyStage, checkpoint: Checkpoint) -> bool:
    """Check the weight files against their manifest or the hub's checksums, and record the result.

    Return whether every file has a checksum and matches it. A manifest is trusted without hashing again,
    since fetching the weights has verified it. Nothing is recorded if a file has no checksum and no other
    file is wrong.
    """
    if listed_hashes(checkpoint.folder):  # Fetching the weights has already verified them against it.
        return stage.check("checksums", True, f"the files are as {MANIFEST} says")
    sums = {path: digest for path in checkpoint.files if (digest := _hub_digest(path))}
    if wrong := [path.name for path, digest in sums.items() if sha256_of(path) != digest]:
        return stage.check(
            "checksums", False, f"not as the hub has them: {abbreviate_names(wrong)}. Fetch them again"
        )
    return len(sums) == len(checkpoint.files) and stage.check("checksums", True, "as the hub has them")


def _hub_digest(path: Path) -> str | None:
    """Return the SHA-256 that the Hugging Face Hub gave for a downloaded file, or None if it is unknown.

    The hub's cache names a large file after its SHA-256, and `hf download --local-dir` writes it to a
    metadata file.
    """
    target, note = path.resolve(), path.parent / ".cache/huggingface/download" / f"{path.name}.metadata"
    names = [target.name] if target.parent.name == "blobs" else []
    with contextlib.suppress(OSError):
        names += note.read_text(errors="replace").split()
    return next((name for name in names if re.fullmatch("[0-9a-f]{64}", name)), None)
