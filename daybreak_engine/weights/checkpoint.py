"""Opens a model's checkpoint, and checks whether the LM head is really tied to the embeddings."""

import logging
import re
import stat
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from daybreak_core.architectures.description import Model
from daybreak_core.hub.source import fetch_weights
from daybreak_core.settings import Settings
from quant.checkpoint import FLOAT_TYPES, Checkpoint

log = logging.getLogger(__name__)

HEAD_TENSOR = re.compile(r"(language_model\.)?lm_head\..*")
# A multi-token prediction layer has a table of its own, under `layers`.
EMBEDDING_TABLE = re.compile(r"(?!.*\.layers\.|mtp\.).*embed_tokens\.weight")
COMPARED_ROWS = 4096  # Rows compared at a time, which bounds the size of the float32 copies.


def open_checkpoint(settings: Settings, model: Model) -> tuple[Model, Checkpoint]:
    """Download the weights if need be, and return the model's description and the opened checkpoint.

    The description is normally `model` itself. If the config ties the embeddings but the checkpoint stores a
    different LM head, the description is changed to use that head, as transformers does.
    """
    checkpoint = Checkpoint(fetch_weights(settings.model, model.commit))
    if has_tied_and_stored_head(model, checkpoint.tensors) and not _head_copies_embeddings(checkpoint):
        log.warning(
            "config.json ties the embeddings, but the stored lm_head differs from them, so it is used."
        )
        model = with_untied_head(model)
    return model, checkpoint


def has_tied_and_stored_head(model: Model, tensor_names: Collection[str]) -> bool:
    """Return whether the config ties the LM head to the embeddings, yet the checkpoint has an `lm_head`."""
    return model.architecture.tied_embeddings and any(map(HEAD_TENSOR.fullmatch, tensor_names))


def with_untied_head(model: Model) -> Model:
    """Return the model as it would be with `tie_word_embeddings: false`."""
    untied = {"tie_word_embeddings": False}
    config = {**model.config, **untied}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | untied
    return replace(model, config=config, architecture=replace(model.architecture, tied_embeddings=False))


def _head_copies_embeddings(checkpoint: Checkpoint) -> bool:
    """Return whether the stored output head has exactly the values of the embedding table.

    If either is stored quantized, the values are not compared and the answer is False.
    """
    stored = checkpoint.tensors
    heads, tables = (list(filter(kind.fullmatch, stored)) for kind in (HEAD_TENSOR, EMBEDDING_TABLE))
    if len(heads) != 1 or len(tables) != 1:  # A quantized head has several tensors.
        return False
    head, table = stored[heads[0]], stored[tables[0]]
    if head.shape != table.shape or not {head.dtype, table.dtype} <= FLOAT_TYPES.keys():
        return False
    slices = (checkpoint.read(name).split(COMPARED_ROWS) for name in (*heads, *tables))
    return all(torch.equal(a.float(), b.float()) for a, b in zip(*slices, strict=True))


def has_private_weights(model: Model, checkpoint: Checkpoint, out: Path) -> bool:
    """Return whether any weight file is unreadable to other users, so that the copy in `out` must be too.

    The answer depends on the "other" permission bits of the weight files and of the folders above them. Two
    kinds of folder are ignored. One is a folder that also contains `out`, since it protects both alike. The
    other is a folder above a Hugging Face Hub model's cache entry, since a closed home folder does not make a
    public model private.
    """
    outside = {*out.resolve().parents, *(model.folder.resolve().parents[2:] if model.commit else ())}

    def is_readable_by_others(path: Path) -> bool:
        folders = {*(path.parent.resolve() / path.name).parents, *path.resolve().parents} - outside
        is_reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
        return is_reachable and bool(path.stat().st_mode & stat.S_IROTH)

    return not all(map(is_readable_by_others, checkpoint.files))
