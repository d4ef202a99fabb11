"""Resolves a model's name to local files: a folder, or a copy from the hub or an object store.

A user's folder is only read. The hub's and the stores' libraries are slow to import, so each is imported only
when a model needs it.
"""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.quantization import MODELSLIM_FILE
from daybreak_core.errors import SetupError
from daybreak_core.hub.file_names import (
    ADAPTER_FILE,
    INDEX,
    MODELSLIM_INDEX,
    SETTINGS_FILES,
    SINGLE_FILE,
    TIKTOKEN_FILE,
    WEIGHT_SUFFIXES,
    image_settings_file,
    is_metadata_file,
)
from daybreak_core.hub.hashes import check_hashes
from daybreak_core.hub.manifest import MANIFEST, listed_hashes

if TYPE_CHECKING:
    from daybreak_core.hub.object_store import StoredModel

log = logging.getLogger(__name__)

_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_NAME_PART}(?:/{_NAME_PART})?", re.ASCII)
_GIT_REF = re.compile(r"(?!/|.*\.\.)[^\x00-\x20\x7f~^:?*\[\\]{1,200}")
# Cached snapshots that were accepted without the hub's listing. A process waits for a stalled hub only once.
_started_without_hub: set[Path] = set()


class AdapterError(SetupError):
    """Reports that a model's weights come with a PEFT adapter, which Daybreak cannot apply."""


def locate(model: str, revision: str | None = None) -> Path:
    """Return the model's local folder, after downloading and verifying its config and tokenizer files.

    The weights are left to `fetch_weights`. `revision` is a hub model's branch, tag or commit, and such a
    model's folder is named after the commit. A hub revision whose config and tokenizer files are all cached
    is used without asking the hub, so a branch that has moved is not followed. Files are verified only if the
    model has a daybreak-manifest.json.
    """
    if revision is not None:
        _check_revision(model, revision)
    if stored := stored_model(model):
        folder = stored.folder
        _check_format(model, stored.objects, weights=True)
        for name in sorted(filter(is_metadata_file, stored.objects), key=lambda name: name != MANIFEST):
            stored.fetch(name)
    else:
        folder = _local_folder(model) or _hub_folder(model, revision)
    check_hashes(folder, filter(is_metadata_file, listed_hashes(folder)))
    return folder


def is_on_hub(model: str) -> bool:
    """Return whether `model` has the form of a hub name, and is neither a local folder nor a URL.

    The hub is not asked. Raises SetupError if `model` is none of the three, or is a folder that holds no
    loadable model.
    """
    return "://" not in model and _local_folder(model) is None


def weight_bytes(model: str, revision: str | None = None) -> tuple[int, int]:
    """Return the total size of the weight files in bytes, and how many of those bytes are not downloaded.

    For a remote model, this first downloads the config and tokenizer files.
    """
    folder, missing = missing_weights(model, revision)
    present = sum(path.stat().st_size for path in weight_files(folder) if path.name not in missing)
    stored = stored_model(model)
    return present + sum(missing.values()), sum(
        map(stored.missing_bytes, missing) if stored else missing.values()
    )


def fetch_weights(model: str, revision: str | None = None) -> list[Path]:
    """Return the paths of the model's safetensors files, after downloading and verifying them.

    Each file's header and length are checked. Its hash is checked only if the model has a
    daybreak-manifest.json.
    """
    folder, missing = missing_weights(model, revision)
    files = weight_files(folder)
    if stored := stored_model(model):
        for path in files:
            stored.fetch(path.name)
    elif missing:
        from daybreak_core.hub import huggingface

        huggingface.download_large(model, list(missing), folder.name)
    for path in files:
        check_safetensors(path)
    check_hashes(folder, [path.name for path in files])
    return files


def has_no_weights(model: str) -> bool:
    """Return whether `model` is a local folder that has no weight files in any format.

    `daybreak inspect` and `daybreak plan` accept such a folder. A folder without a usable config.json raises
    SetupError.
    """
    folder = None if "://" in model else _local_folder(model)
    return folder is not None and not any(name.endswith(WEIGHT_SUFFIXES) for name in _names_in(folder))


def _check_revision(model: str, revision: str) -> None:
    if not is_on_hub(model):
        raise SetupError(
            f"--revision pins a model on the Hugging Face hub, but {model} is a folder or a URL. Leave it "
            "out. To name a revision for a rollout, use --revision-name."
        )
    if not _GIT_REF.fullmatch(revision):
        raise SetupError(
            f"--revision is {revision!r}. Give the name of a branch or a tag, or a commit's hash."
        )


def stored_model(model: str) -> "StoredModel | None":
    """Return the object-store model at the URL `model`, or None if `model` is not a URL.

    The first call for a URL lists the store over the network. A URL of an unsupported kind raises SetupError.
    """
    if "://" not in model:
        return None
    if url := re.match(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)", model):
        raise SetupError(f"A model on the hub is given by its name, not its URL. Try {url[1]}.")
    from daybreak_core.hub.object_store import open_stored

    return open_stored(model)


def _hub_folder(model: str, revision: str | None) -> Path:
    """Return the folder of a hub revision's snapshot, after downloading its config and tokenizer files.

    A cached snapshot that has them all is returned without asking the hub. If the hub gives no listing, a
    cached snapshot is still used unless it lacks a file that matters.
    """
    from daybreak_core.hub import huggingface

    cached = huggingface.cached_folder(model, revision)
    recorded = huggingface.cached_listing(model, cached.name) if cached else None
    if cached and recorded:
        _check_format(model, recorded, weights=True)
        if not _missing_metadata_files(cached, recorded):
            return cached
    if cached and cached in _started_without_hub:
        return cached
    if cached and all(path.exists() for path in weight_files(cached)):
        revision = cached.name  # Complete this commit, rather than change the weights.
    try:
        listing = huggingface.list_files(model, revision)
    except SetupError as error:
        if not cached:
            raise
        if (
            lacking := _missing_settings(cached, recorded)
            if recorded
            else _missing_usual_files(model, cached)
        ):
            raise SetupError(
                f"The cached copy of {model} lacks {', '.join(lacking)}. {error} "
                f"To serve the copy as it is, give its folder, {cached}."
            ) from error
        _check_format(model, _names_in(cached), weights=False)
        log.warning("The hub did not list the files of %s, so its cached copy is used.", model)
        _started_without_hub.add(cached)
        return cached
    _check_format(model, listing, weights=True)
    folder = huggingface.download_config(model, revision)
    listing = huggingface.cached_listing(model, folder.name) or listing
    _check_format(model, listing, weights=True)  # The branch may have moved since it was listed.
    if missing := _missing_metadata_files(folder, listing):
        huggingface.download_small(model, missing, folder.name)
    return folder


def _missing_metadata_files(folder: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if is_metadata_file(name) and not (folder / name).exists()]


def _missing_settings(snapshot: Path, listing: Collection[str]) -> list[str]:
    """Return the config, tokenizer and template files that a cached hub snapshot needs but lacks.

    `listing` names all the files in the snapshot's commit. Only files that affect the model's output count.
    """
    tokenizer_config = snapshot / "tokenizer_config.json"
    read = set(SETTINGS_FILES)
    if tokenizer_config.exists() and "added_tokens_decoder" in read_json(tokenizer_config):
        read -= {"special_tokens_map.json", "added_tokens.json"}
    if "vision_config" not in read_json(snapshot / "config.json"):
        read.remove("preprocessor_config.json")
    return _missing_metadata_files(snapshot, [name for name in listing if name in read])


def _missing_usual_files(model: str, snapshot: Path) -> list[str]:
    """Return the usual config and tokenizer files that a snapshot lacks, for when the hub gives no listing.

    A chat template is not counted: a base model has none, and without one a chat request is refused.
    """
    from daybreak_core.hub import huggingface

    vocabulary = TIKTOKEN_FILE if (snapshot / TIKTOKEN_FILE).exists() else "tokenizer.json"
    usual = [vocabulary, "tokenizer_config.json", "generation_config.json"]
    if "vision_config" in read_json(snapshot / "config.json"):
        usual.append(image_settings_file(snapshot).name)
    missing = _missing_metadata_files(snapshot, usual)
    return [name for name in missing if not huggingface.is_known_absent(model, name, snapshot.name)]


def _local_folder(model: str) -> Path | None:
    """Return the folder that `model` names, or None if it is a hub name. Anything else is a SetupError.

    So is a folder whose file names are not those of a loadable model.
    """
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        _check_format(model, _names_in(path), weights=False)
        return path.absolute()
    if model.lower().endswith(".gguf"):
        raise _gguf_error(model)
    if os.path.exists(path):
        raise SetupError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    if not _HUB_NAME.fullmatch(model):
        raise SetupError(
            f"There is no folder {model}, and that is not a Hugging Face name such as OWNER/MODEL. "
            "Check the spelling."
        )
    return None


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise SetupError(f"Cannot read {folder}: {error.strerror}. Let this user read it.") from error


def _check_format(model: str, names: Collection[str], *, weights: bool) -> None:
    """Raise a SetupError unless the file names are those of a model that Daybreak can load.

    With `weights`, the names must include a safetensors file.
    """
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
    if not has_safetensors and any(name.lower().endswith(".gguf") for name in names):
        raise _gguf_error(model)
    if "config.json" not in names:
        remedy = "Give the folder or name of a model in the Hugging Face format."
        if ADAPTER_FILE in names:
            remedy = "It is an adapter: merge it into its base model first."
        elif "snapshots" in names:
            remedy = "It is a cache entry: give the model's name, or a folder inside snapshots/."
        raise SetupError(f"{model} has no config.json. {remedy}")
    if ADAPTER_FILE in names:
        raise AdapterError(
            f"{model} holds a PEFT adapter ({ADAPTER_FILE}), which transformers would apply and Daybreak "
            "cannot. Merge it into the weights with PEFT's `merge_and_unload`, and save them to a new "
            "folder. To serve these weights as they are, give a folder without the adapter's files."
        )
    if weights and not has_safetensors:
        raise SetupError(
            f"{model} has no safetensors weights. Pickled ones (.bin, .pt) can run code and are never "
            "loaded: convert them, or choose a model that is published as safetensors."
        )


def _gguf_error(model: str) -> SetupError:
    return SetupError(
        f"{model} is in the GGUF format, which Daybreak does not read. Give the original safetensors "
        "model instead: Daybreak quantizes it when it starts (see --quantization)."
    )


def weight_files(folder: Path) -> list[Path]:
    """Return the paths of the checkpoint's weight files, whether or not they have been downloaded.

    They are the shards that the folder's safetensors index names or, if it has no index, the single
    checkpoint file. Other safetensors files in the folder are ignored.
    """
    index, single = folder / INDEX, folder / SINGLE_FILE
    if (folder / MODELSLIM_FILE).exists():  # Older versions of ModelSlim put the scheme in file names.
        index = min(folder.glob("quant_model_weight*.index.json"), default=folder / MODELSLIM_INDEX)
        single = min(
            folder.glob("quant_model_weight*.safetensors"), default=index.with_suffix("").with_suffix("")
        )
    if not index.exists():
        return [single]
    shards = read_json(index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise SetupError(f"{index} must map tensors to files beside it. Fetch the model again.")
    return [folder / name for name in sorted(set(names))]


def missing_weights(model: str, revision: str | None = None) -> tuple[Path, dict[str, int]]:
    """Return the model's folder, and the size by name of each weight file that is yet to be downloaded.

    A remote model's config and tokenizer files are downloaded first. Raises SetupError if the safetensors
    index names a file that the model lacks, or if the model holds both a sharded and a single-file
    checkpoint.
    """
    folder = locate(model, revision)
    wanted = [path.name for path in weight_files(folder)]
    missing = [name for name in wanted if not (folder / name).exists()]
    sizes: dict[str, int] = {}
    if stored := stored_model(model):
        sizes = {name: entry.size for name, entry in stored.objects.items()}
    elif is_on_hub(model):
        from daybreak_core.hub import huggingface

        sizes = huggingface.cached_listing(model, folder.name) or {}
        if missing and not sizes:
            sizes = huggingface.list_files(model, folder.name)
    elif missing:
        _check_format(model, _names_in(folder), weights=True)
    if lost := [name for name in missing if name not in sizes]:
        remedy = "Fetch the whole model again."
        if not stored and is_on_hub(model):
            remedy = "The repository itself is incomplete: choose another commit with --revision."
            if (folder / INDEX).exists():
                remedy += f" If {INDEX} is stale, serve a folder from `hf download --local-dir` without it."
        elif (folder / INDEX).exists():
            remedy += f" If {INDEX} is left over from other weights, delete it."
        raise SetupError(f"{model} lacks {', '.join(lost)}. {remedy}")
    has_single = SINGLE_FILE in sizes or (folder / SINGLE_FILE).exists()
    if has_single and SINGLE_FILE not in wanted and not (folder / MODELSLIM_FILE).exists():
        raise SetupError(
            f"{model} holds two checkpoints: {SINGLE_FILE}, which transformers would load, and the shards "
            f"of {INDEX}. Serve a folder that has only one of those two files."
        )
    return folder, {name: sizes[name] for name in missing}


def check_safetensors(path: Path) -> None:
    """Raise a SetupError if a safetensors file is unreadable, truncated or only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            if file.read(19) == b"version https://git":
                raise SetupError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` there.")
        with safe_open(path, "numpy"):
            pass
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror or error}. Let this user read it.") from error
    except SafetensorError as error:
        raise SetupError(
            f"{path} is cut short or damaged ({error}). Delete it and fetch it again."
        ) from error
