"""Where a model's files are: a folder, which is only read, or a copy from the hub or an object store.

Their libraries are slow to import, so each is imported only for a model that is there.
"""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.quantization import MODELOPT_FILE, MODELSLIM_FILE
from daybreak_core.errors import SetupError
from daybreak_core.hub.hashes import check_hashes
from daybreak_core.hub.manifest import MANIFEST, listed_hashes

if TYPE_CHECKING:
    from daybreak_core.hub.object_store import StoredModel

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MODELSLIM_INDEX = "quant_model_weights.safetensors.index.json"
TIKTOKEN_FILE = "tiktoken.model"
TEMPLATES_FOLDER = "additional_chat_templates"
ADAPTER_FILE = "adapter_config.json"
# The files that Daybreak reads, apart from the weights, their index and their manifest.
SETTINGS_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", TIKTOKEN_FILE,
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "added_tokens.json", f"{TEMPLATES_FOLDER}/default.jinja",
    f"{TEMPLATES_FOLDER}/tool_use.jinja", MODELOPT_FILE, MODELSLIM_FILE,
)  # fmt: skip
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(rf"(?!.*(?:--|\.\.|\.git$)){_NAME_PART}(?:/{_NAME_PART})?", re.ASCII)
_GIT_REF = re.compile(r"(?!/|.*\.\.)[^\x00-\x20\x7f~^:?*\[\\]{1,200}")
# Snapshots that this process has accepted with no listing, so that it waits for a stalled hub only once.
_started_without_hub: set[Path] = set()


class AdapterError(SetupError):
    """The model's weights come with an adapter, which Daybreak cannot apply."""


def locate(model: str, revision: str | None = None) -> Path:
    """Return the folder with the model's config and tokenizer, which are downloaded if need be, and checked.

    `revision` is a hub model's branch, tag or commit. Its folder is named after the commit.
    """
    if revision is not None:
        _check_revision(model, revision)
    if stored := stored_model(model):
        folder = stored.folder
        _check_format(model, stored.objects, weights=True)
        for name in sorted(filter(_is_small, stored.objects), key=lambda name: name != MANIFEST):
            stored.fetch(name)
    else:
        folder = _local_folder(model) or _hub_folder(model, revision)
    check_hashes(folder, filter(_is_small, listed_hashes(folder)))
    return folder


def is_on_hub(model: str) -> bool:
    """Return whether `model` is a name on the hub, and neither a folder nor a URL."""
    return "://" not in model and _local_folder(model) is None


def weight_bytes(model: str, revision: str | None = None) -> tuple[int, int]:
    """Return the size of the weights, and how much of it is still to be downloaded."""
    folder, missing = missing_weights(model, revision)
    present = sum(path.stat().st_size for path in weight_files(folder) if path.name not in missing)
    stored = stored_model(model)
    return present + sum(missing.values()), sum(
        map(stored.missing_bytes, missing) if stored else missing.values()
    )


def fetch_weights(model: str, revision: str | None = None) -> list[Path]:
    """Return the safetensors files in the folder from `locate`, downloaded if need be, and checked."""
    folder, missing = missing_weights(model, revision)
    files = weight_files(folder)
    if stored := stored_model(model):
        for path in files:
            stored.fetch(path.name)
    elif missing:
        from daybreak_core.hub import huggingface as hub

        hub.download_large(model, list(missing), folder.name)
    for path in files:
        check_safetensors(path)
    check_hashes(folder, [path.name for path in files])
    return files


def has_no_weights(model: str) -> bool:
    """Return whether `model` is a folder with no weights in any format. `inspect` and `plan` take those."""
    folder = None if "://" in model else _local_folder(model)
    return folder is not None and not any(name.endswith(WEIGHT_SUFFIXES) for name in _names_in(folder))


def image_settings_file(folder: Path) -> Path:
    """Newer checkpoints keep these settings under the key `image_processor`, older ones by themselves."""
    path = folder / "processor_config.json"
    is_there = path.exists() and read_json(path).get("image_processor") is not None
    return path if is_there else folder / "preprocessor_config.json"


def _is_small(name: str) -> bool:
    """Return whether the file describes the model. All services read these, and only workers the weights."""
    folder, _, base = name.rpartition("/")
    if folder:  # Other folders hold other formats, such as ONNX.
        return folder == TEMPLATES_FOLDER and base.endswith(".jinja")
    return name.endswith((".json", ".jinja")) or name == TIKTOKEN_FILE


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
    """None unless `model` is a URL."""
    if "://" not in model:
        return None
    if url := re.match(r"https?://(?:huggingface\.co|hf\.co)/([^/]+/[^/?#]+)", model):
        raise SetupError(f"A model on the hub is given by its name, not its URL. Try {url[1]}.")
    from daybreak_core.hub.object_store import open_stored

    return open_stored(model)


def _hub_folder(model: str, revision: str | None) -> Path:
    """Return the revision's snapshot, with every small file that its commit has."""
    from daybreak_core.hub import huggingface as hub

    cached = hub.cached_folder(model, revision)
    recorded = hub.cached_listing(model, cached.name) if cached else None
    if cached and recorded:
        _check_format(model, recorded, weights=True)
        if not _missing_small_files(cached, recorded):
            return cached
    if cached and cached in _started_without_hub:
        return cached
    if cached and all(path.exists() for path in weight_files(cached)):
        revision = cached.name  # Complete this commit, rather than change the weights.
    try:
        listing = hub.list_files(model, revision)
    except SetupError as error:
        if not cached:
            raise
        if lacking := _missing_settings(cached, recorded) if recorded else _doubtful_files(model, cached):
            raise SetupError(
                f"The cached copy of {model} lacks {', '.join(lacking)}. {error} "
                f"To serve the copy as it is, give its folder, {cached}."
            ) from error
        _check_format(model, _names_in(cached), weights=False)
        log.warning("The hub did not list the files of %s, so its cached copy is used.", model)
        _started_without_hub.add(cached)
        return cached
    _check_format(model, listing, weights=True)
    folder = hub.download_config(model, revision)
    listing = hub.cached_listing(model, folder.name) or listing
    _check_format(model, listing, weights=True)  # The branch may have moved since it was listed.
    if missing := _missing_small_files(folder, listing):
        hub.download_small(model, missing, folder.name)
    return folder


def _missing_small_files(folder: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if _is_small(name) and not (folder / name).exists()]


def _missing_settings(snapshot: Path, listing: Collection[str]) -> list[str]:
    """Return the commit's files that the snapshot lacks, and without which replies would differ."""
    tokenizer_config = snapshot / "tokenizer_config.json"
    read = set(SETTINGS_FILES)
    if tokenizer_config.exists() and "added_tokens_decoder" in read_json(tokenizer_config):
        read -= {"special_tokens_map.json", "added_tokens.json"}
    if "vision_config" not in read_json(snapshot / "config.json"):
        read.remove("preprocessor_config.json")
    return _missing_small_files(snapshot, [name for name in listing if name in read])


def _doubtful_files(model: str, snapshot: Path) -> list[str]:
    """Return the usual files that a snapshot lacks, where no listing says which files its commit has.

    A chat template is not among them: a base model has none, and without one a chat request is refused.
    """
    from daybreak_core.hub import huggingface as hub

    vocabulary = TIKTOKEN_FILE if (snapshot / TIKTOKEN_FILE).exists() else "tokenizer.json"
    usual = [vocabulary, "tokenizer_config.json", "generation_config.json"]
    if "vision_config" in read_json(snapshot / "config.json"):
        usual.append(image_settings_file(snapshot).name)
    missing = _missing_small_files(snapshot, usual)
    return [name for name in missing if not hub.is_known_absent(model, name, snapshot.name)]


def _local_folder(model: str) -> Path | None:
    """None for a hub name."""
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
    """The files of one checkpoint, present or not. Other safetensors beside them are duplicates."""
    index, single = folder / INDEX, folder / SINGLE_FILE
    if (folder / MODELSLIM_FILE).exists():  # Its older versions put the scheme in the names.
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
    """Return the model's folder, and the sizes of the weight files that are still to be downloaded.

    A model whose files do not agree with its index is refused.
    """
    folder = locate(model, revision)
    wanted = [path.name for path in weight_files(folder)]
    missing = [name for name in wanted if not (folder / name).exists()]
    sizes: dict[str, int] = {}
    if stored := stored_model(model):
        sizes = {name: entry.size for name, entry in stored.objects.items()}
    elif is_on_hub(model):
        from daybreak_core.hub import huggingface as hub

        sizes = hub.cached_listing(model, folder.name) or {}
        if missing and not sizes:
            sizes = hub.list_files(model, folder.name)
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
