"""Lists and downloads models on the Hugging Face hub, with timeouts and errors that name a remedy."""

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, FOLDER_MODE
from daybreak_core.hub import download, remote_calls
from daybreak_core.hub.download import cache_entry, download_file
from daybreak_core.hub.remote_calls import call_for_metadata, reason_of, start_call, without_credentials

Listing = dict[str, int]  # File sizes, by path within the repository.
MTIME_RESOLUTION_SECONDS = 2.0  # The resolution of the coarsest file systems.


class HubUnreachableError(SetupError):
    """Reports that the hub could not be asked, so it is unknown whether the model exists."""


def cached_folder(model: str, revision: str | None) -> Path | None:
    """Return the folder of a revision's cached snapshot, or None if its config.json is not cached.

    The folder may lack other files. A `revision` of None means the default branch, as it was last cached.
    """
    config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def cached_listing(model: str, commit: str) -> Listing | None:
    """Return the size of each file in a hub commit, by path, from the local cache alone.

    Return None if no earlier download has cached the commit's file list.
    """
    try:
        return _sizes(huggingface_hub.get_cached_repo_tree(model, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return None


def is_known_absent(model: str, name: str, commit: str) -> bool:
    """Return whether the local hub cache records that the file `name` does not exist in this commit.

    transformers leaves such a record when it asks the hub for an optional file that is missing.
    """
    return not isinstance(huggingface_hub.try_to_load_from_cache(model, name, revision=commit), str | None)


def list_files(model: str, revision: str | None) -> Listing:
    """Ask the hub for the size of each file in a model's revision, by path."""
    api = huggingface_hub.HfApi()
    with _translate_errors(model, revision):
        # This call has no retries, so a host without a network fails at once.
        call_for_metadata(partial(api.model_info, model, revision=revision))
        return call_for_metadata(lambda: _sizes(api.list_repo_tree(model, revision=revision, recursive=True)))


def download_config(model: str, revision: str | None) -> Path:
    """Download a model's config.json, cache its commit's file list, and return the snapshot's folder.

    The commit is the one that config.json came from, since a mirror may report a newer commit than it holds.
    If the model is private or gated and has no cache folder yet, the folder is created owner-only.
    """
    with _translate_errors(model, revision), _keep_private(model), _no_progress_bars():
        _hide_if_private(model, revision)
        folder = _download_small(model, "config.json", revision).parent
        record = partial(huggingface_hub.snapshot_download, model, revision=folder.name)
        with contextlib.suppress(Exception):  # Without the record, the next start lists the files again.
            call_for_metadata(partial(record, allow_patterns="config.json"))
    return folder


def download_small(model: str, names: Sequence[str], commit: str) -> None:
    """Download the named small files of a hub commit into the cache, concurrently and without progress bars.

    Call `download_config` first, since it creates the owner-only cache folder of a private model.
    """
    with _translate_errors(model, commit), _keep_private(model), _no_progress_bars():
        for call in [start_call(partial(_download_small, model, name, commit)) for name in names]:
            call.result()


def download_large(model: str, names: Sequence[str], commit: str) -> None:
    """Download the named files of a hub commit into the cache, one after another, with progress bars.

    The new files of a private or gated model are made owner-only.
    """
    with _translate_errors(model, commit), _keep_private(model):
        is_private = _hide_if_private(model, commit)
        for name in names:
            started = time.time()
            path = download_file(model, name, commit, download.WEIGHTS_STALL_SECONDS)
            if is_private:  # Another program may have created the cache entry world-readable.
                _restrict([path], started)


def read_header(model: str, name: str, commit: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return each tensor's type and shape, from ranged reads of a safetensors file."""
    read = partial(huggingface_hub.HfApi().parse_safetensors_file_metadata, model, name, revision=commit)
    with _translate_errors(model, commit):
        header = call_for_metadata(read)
    return {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in header.tensors.items()}


def _sizes(entries: Iterable[object]) -> Listing:
    return {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}


def _download_small(model: str, name: str, revision: str | None) -> Path:
    return download_file(model, name, revision, remote_calls.METADATA_TIMEOUT_SECONDS)


def _hide_if_private(model: str, revision: str | None) -> bool:
    """Return whether a hub model is private or gated. If so, create its cache folder with mode 0700.

    A folder that exists keeps its mode, since other users may depend on it.
    """
    info = call_for_metadata(partial(huggingface_hub.HfApi().model_info, model, revision=revision))
    # A mirror may not report `private`. Anything that is fetched with a token then counts as private.
    is_private = bool(info.gated or (huggingface_hub.get_token() if info.private is None else info.private))
    if is_private:
        cache_entry(model).mkdir(FOLDER_MODE, parents=True, exist_ok=True)
    return is_private


@contextlib.contextmanager
def _keep_private(model: str) -> Iterator[None]:
    """On exit, make newly downloaded files owner-only, if the model's cache folder is owner-only.

    huggingface_hub creates files according to the umask, which may let other users read them.
    """
    started = time.time()
    try:
        yield
    finally:
        root = cache_entry(model)
        if root.is_dir() and stat.S_IMODE(root.stat().st_mode) == FOLDER_MODE:
            _restrict(root.rglob("*"), started)


def _restrict(paths: Iterable[Path], since: float) -> None:
    """Remove other users' access to each of `paths` that was modified after the Unix time `since`.

    Symlinks are followed, since a file's data may lie in the part of the cache that models share. An older
    file in that part was written by someone else, and keeps its mode.
    """
    for path in paths:
        with contextlib.suppress(OSError):  # The file is another user's, read-only, or gone.
            if path.stat().st_mtime >= since - MTIME_RESOLUTION_SECONDS:
                os.chmod(path, FOLDER_MODE if path.is_dir() else FILE_MODE)


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not utils.are_progress_bars_disabled():  # type: ignore[attr-defined]
            utils.disable_progress_bars()  # type: ignore[attr-defined]
            stack.callback(utils.enable_progress_bars)  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def _translate_errors(model: str, revision: str | None) -> Iterator[None]:
    """Turn the hub library's errors into SetupErrors that name a remedy."""
    endpoint = without_credentials(constants.ENDPOINT)
    try:
        yield
    except errors.GatedRepoError as error:
        raise SetupError(
            f"{model} is gated. Accept its terms at {endpoint}/{model}, then set HF_TOKEN to a "
            "token of that account."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(
            f"{model} has no branch, tag or commit {revision or constants.DEFAULT_REVISION!r} at {endpoint}. "
            "Give one that it has with --revision."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        wanted = f"{model} at {revision}" if revision else model
        raise HubUnreachableError(
            f"{wanted} is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set. "
            "Unset it to download."
        ) from error
    # The errors of the hub's library and of its HTTP client share no narrower base.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            spelling = (
                f"the spelling, and that it has the revision {revision}" if revision else "the spelling"
            )
            raise SetupError(
                f"{model} is neither a folder here nor a model that the Hugging Face hub will serve "
                f"(HTTP {status}). Check {spelling}. For a private model, set HF_TOKEN."
            ) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise SetupError(
                f"Cannot store {model} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HOME to another folder."
            ) from error
        raise HubUnreachableError(
            f"{model} is not a folder, and downloading it from {endpoint} failed ({reason_of(error)}). "
            "Check the network and try again, or give the folder of a downloaded model."
        ) from error
