"""Reads and writes golden files, which store a reference implementation's activations for a test input.

A golden file lets a host verify a model without transformers, or without the memory for float32.
docs/verify.md defines the format.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_core.architectures.description import Model
from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE

VERSION = "1"
LOGITS, IMAGE_EMBEDDINGS = "logits", "image_embeddings"
MIN_TOKENS = 16


def layer_of(name: str) -> int | None:
    """Return the index after "layers" or "blocks" in a dotted name (3 for "model.layers.3.mlp"), or None."""
    match = re.search(r"(?:^|\.)(?:layers|blocks)\.(\d+)(?:\.|$)", name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Golden:
    """Holds a test input, and the activations and logits that a reference implementation computed for it.

    `points` maps the name of each tensor, such as a module's input or output, to its values.
    """

    source: str
    sample: Sample
    points: Mapping[str, Tensor]
    # The SHA-256 of each tensor of the checkpoint that the reference ran. Empty if the file lists none.
    digests: Mapping[str, str] = field(default_factory=dict)

    @property
    def logits(self) -> Tensor:
        """The reference's logits, as float32 [tokens, vocabulary]."""
        return self.points[LOGITS].reshape(len(self.sample.tokens), -1).float()

    def check_fit(self, model: Model, path: Path) -> None:
        """Raise a SetupError if these reference outputs were evidently made for another model than `model`.

        The vocabulary size, the image placeholder token and the context length are checked. `path` is the
        file that the outputs were read from, for the message.
        """
        tokens, architecture = self.sample.tokens, model.architecture
        if self.logits.shape[1] != architecture.vocab_size:
            fault = f"its vocabulary has {self.logits.shape[1]} tokens, not {architecture.vocab_size}"
        elif any(tokens[position] != architecture.image_token_id for position in self.sample.placeholders):
            fault = "its image positions do not hold this model's placeholder token"
        elif len(tokens) > architecture.max_positions:
            fault = f"it has {len(tokens)} tokens, and the model {architecture.max_positions} positions"
        else:
            return
        raise SetupError(f"--golden {path} is not for {model.name}: {fault}. Give that model's own file.")


def check_replaceable(path: Path) -> None:
    """Raise a SetupError if `--save-golden` would overwrite an unrelated file, such as a file of weights.

    `path` must be absent, be empty, or hold reference outputs that were saved earlier.
    """
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if "daybreak_golden" in (file.metadata() or {}):
            return
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        raise SetupError(f"--save-golden {path} exists, and is no golden file. Choose another name.")


def write_golden(golden: Golden, path: Path, is_private: bool) -> None:
    """Save reference outputs atomically as a safetensors file, which is owner-only if `is_private`."""
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in golden.points.items()}
    tensors["tokens"] = torch.tensor(golden.sample.tokens)
    if image := golden.sample.image:
        tensors["image"] = torch.from_numpy(np.array(image))
        tensors["image_positions"] = torch.tensor(golden.sample.placeholders)
    metadata = {"daybreak_golden": VERSION, "source": golden.source, "sha256": json.dumps(golden.digests)}
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.touch(FILE_MODE if is_private else 0o666)
        # Keep the mode that the umask gave, since safetensors makes its files readable by the owner only.
        mode = temporary.stat().st_mode
        save_file(tensors, temporary, metadata)
        temporary.chmod(mode)
        temporary.replace(path)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot write --save-golden {path} ({error}). Choose another place.") from error
    finally:
        temporary.unlink(missing_ok=True)


def read_golden(path: Path) -> Golden:
    """Load and validate the reference outputs in a `--golden` file. Raise a SetupError if it is unusable."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get("daybreak_golden")) != VERSION:
                found = "no golden file" if version is None else f"a golden file of version {version!r}"
                raise SetupError(
                    f"--golden {path} is {found}, and this Daybreak reads version {VERSION}. "
                    "Write one with --save-golden."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return _parse(tensors, metadata)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot read --golden {path} ({error}). Write one with --save-golden.") from error
    except ValueError as error:
        raise SetupError(f"--golden {path} cannot be used: {error}. See docs/verify.md.") from error


def _parse(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> Golden:
    tokens, pixels, logits = tensors.pop("tokens", None), tensors.pop("image", None), tensors.get(LOGITS)
    if tokens is None or tokens.dtype not in (torch.int32, torch.int64) or tokens.numel() < MIN_TOKENS:
        raise ValueError(f"`tokens` must be at least {MIN_TOKENS} integers")
    if logits is None or logits.ndim < 2 or logits.shape[:-1].numel() != tokens.numel():
        raise ValueError("`logits` must have a row for each token")
    if tokens.min() < 0 or tokens.max() >= logits.shape[-1]:
        raise ValueError("`tokens` must lie within the vocabulary of `logits`")
    for name, x in tensors.items():
        if name.endswith(".epsilon") and (x.numel() != 1 or not x.is_floating_point()):
            raise ValueError(f"`{name}` must be one float")
    sample = Sample(tokens.flatten().tolist())
    if pixels is not None:
        positions = tensors.pop("image_positions", torch.empty(0)).flatten().long().tolist()
        if pixels.dtype != torch.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.numel():
            raise ValueError("`image` must be uint8 [height, width, 3]")
        if (
            IMAGE_EMBEDDINGS not in tensors
            or not positions
            or min(positions) < 0
            or max(positions) >= tokens.numel()
        ):
            raise ValueError(f"`image` needs `{IMAGE_EMBEDDINGS}`, and `image_positions` among the tokens")
        sample = Sample(sample.tokens, Image.fromarray(pixels.numpy()), sorted(positions))
    digests = json.loads(metadata.get("sha256", "{}"))
    if not isinstance(digests, dict):
        raise ValueError("`sha256` must be a JSON object")
    return Golden(metadata.get("source", "an unnamed implementation"), sample, tensors, digests)
