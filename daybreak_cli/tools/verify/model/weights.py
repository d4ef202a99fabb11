"""Whether a checkpoint is what it should be. A reference that reads the same files cannot tell."""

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

LARGEST = torch.finfo(torch.float16).max  # Training leaves nothing near it, and stray bytes do.
HOLE_BYTES = 4096  # A block of a file system that was never written.
WEIGHTS = (".weight", ".weight_packed", ".qweight")  # Biases, zero points and indices may be all zeros.
# A matrix's usual value, over that of the same matrix in the usual layer.
LARGEST_RATIO, SAMPLED_VALUES = 30, 1 << 16


def check_weights(stage: VerifyStage, checkpoint: Checkpoint, expected: Mapping[str, str]) -> dict[str, str]:
    """`expected` has a golden file's digests of the tensors. Returns this checkpoint's."""
    digests, sizes, broken, odd = {}, {}, [], []
    for name, stored in checkpoint.tensors.items():
        tensor = checkpoint.read(name).reshape(-1)
        digests[name] = hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest()
        if stored.dtype in FLOAT_TYPES and len(tensor):
            peak = torch.stack(tensor.aminmax()).float().abs().max()
            if not peak.isfinite():
                broken.append(name)
            elif peak > LARGEST:
                odd.append(f"{name} reaches {peak:.1e}")
            elif len(stored.shape) == 2 and name.endswith(WEIGHTS):
                sizes[name] = float(tensor[:SAMPLED_VALUES].float().abs().median())
        if (name.endswith(WEIGHTS) or (stored.dtype in FLOAT_TYPES and stored.shape[1:])) and len(tensor):
            # Outside the layers, a table's unused rows may be zeros.
            is_dense = len(stored.shape) > 1 and layer_of(name) is not None
            values = tensor if stored.dtype in FLOAT_TYPES else tensor.view(torch.uint8)
            if _has_zeros(values, HOLE_BYTES if is_dense else tensor.nbytes):
                odd.append(f"{name} has a run of zeros")
    odd += _out_of_scale(sizes)

    is_vouched_for = _check_files(stage, checkpoint)
    if expected:
        changed = [name for name in {**expected, **digests} if expected.get(name) != digests.get(name)]
        finding = (
            f"not those of the golden file: {abbreviate_names(changed)}"
            if changed
            else "as in the golden file"
        )
        is_vouched_for |= stage.check("tensors", not changed, finding)
    elif not stage.checks:
        stage.skip(
            "checksums",
            "there are none, so damage that leaves plausible values passes. Give --golden",
            required=False,
        )
    if broken:
        stage.check("values", False, f"NaN or infinity in {abbreviate_names(broken)}. Fetch the model again")
    elif odd and is_vouched_for:
        stage.note("values", f"unusual, but as published: {abbreviate_names(odd)}")
    elif odd:
        stage.check(
            "values", False, f"{abbreviate_names(odd)}. Fetch the model again, or vouch for it in {MANIFEST}"
        )
    else:
        stage.check("values", True, f"{len(digests):,} tensors are finite and plausible")
    return digests


def _has_zeros(values: Tensor, size: int) -> bool:
    """Any run of `size` bytes covers an aligned one of half the size."""
    run = min(max(size // 2 // values.itemsize, 1), len(values))
    runs = values[: len(values) // run * run].view(-1, run)
    return not runs[runs[:, 0] == 0].any(dim=1).all()


def _out_of_scale(sizes: Mapping[str, float]) -> list[str]:
    """Only large ones count, since an expert that training never chose dwindles."""
    kinds: defaultdict[str, list[str]] = defaultdict(list)
    for name in sizes:
        kinds[re.sub(r"\.\d+\.", ".", name) if layer_of(name) is not None else name].append(name)
    found = []
    for names in kinds.values():
        usual = statistics.median_low(sizes[name] for name in names)
        found += [
            f"{name} is {sizes[name] / usual:,.0f} times as large as in other layers"
            for name in names
            if sizes[name] > LARGEST_RATIO * usual > 0
        ]
    return found


def _check_files(stage: VerifyStage, checkpoint: Checkpoint) -> bool:
    """Returns whether every weight file has a checksum, and meets it."""
    if listed_hashes(checkpoint.folder):  # Fetching has refused a file that differs.
        return stage.check("checksums", True, f"the files are as {MANIFEST} says")
    sums = {path: digest for path in checkpoint.files if (digest := _hub_digest(path))}
    if wrong := [path.name for path, digest in sums.items() if sha256_of(path) != digest]:
        return stage.check(
            "checksums", False, f"not as the hub has them: {abbreviate_names(wrong)}. Fetch them again"
        )
    return len(sums) == len(checkpoint.files) and stage.check("checksums", True, "as the hub has them")


def _hub_digest(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256, and `hf download --local-dir` notes it."""
    target, note = path.resolve(), path.parent / ".cache/huggingface/download" / f"{path.name}.metadata"
    names = [target.name] if target.parent.name == "blobs" else []
    with contextlib.suppress(OSError):
        names += note.read_text(errors="replace").split()
    return next((name for name in names if re.fullmatch("[0-9a-f]{64}", name)), None)
