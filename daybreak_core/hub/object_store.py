"""Downloads a model from an object store, such as S3, and maintains this host's copy of it.

    ROOT/listing.json     the store's last listing, for starting while the store is unreachable
    ROOT/blobs/KEY        one version of one object; named KEY.partial during its download
    ROOT/KEY/NAME         a link to a blob, created once the blob is complete and verified

A changed object gets a new blob and a new folder of links, so files never change under a running service.
"""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from filelock import FileLock

from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import FILE_MODE, FOLDER_MODE, make_private_folder, private_opener
from daybreak_core.hub.file_names import TEMPLATES_FOLDER
from daybreak_core.hub.hashes import assets_folder, sha256_of
from daybreak_core.hub.manifest import MANIFEST, listed_hashes
from daybreak_core.hub.remote_calls import call_for_metadata, reason_of, start_call, wait_for_call

log = logging.getLogger(__name__)

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "oss": "ossfs"}
# The keys under which those packages report an object's version, the most exact first.
VERSION_KEYS = ("generation", "ETag", "etag", "LastModified", "last_modified", "created")
MAX_CHUNK_BYTES = 16 << 20
MIN_CHUNK_BYTES = 256 << 10
CHUNKS_IN_FLIGHT = 8
CHUNK_SECONDS = 5  # The target duration of one ranged read on a slow link.
READ_TIMEOUT_SECONDS = 45.0


class StoreUnreachableError(SetupError):
    """Reports that the store could not be asked, so it is unknown whether the model exists."""


class StoredObject(NamedTuple):
    """Identifies one version of an object in the store."""

    size: int
    version: str


class StoredModel:
    """Represents a model in an object store, with the object versions that were listed when it was opened.

    `objects` is that listing, and `folder` is the local folder into which `fetch` puts files. Construction
    lists the store over the network. If the store is unreachable, the listing that an earlier run saved is
    used, if there is one.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._store = _connect(url)
        self._root = assets_folder() / "objects-1" / _key(url)
        with contextlib.suppress(OSError):  # An existing copy may have been created with a wider mode.
            self._root.chmod(FOLDER_MODE)
        self.objects = self._list_or_use_saved()
        self.folder = self._root / _key(sorted(self.objects.items()))

    def missing_bytes(self, name: str) -> int:
        """Return how many bytes of an object are still to be downloaded."""
        blob = self._blob(name)
        for path in (blob.with_suffix(".partial"), blob):
            with contextlib.suppress(OSError):
                return self.objects[name].size - path.stat().st_size
        return self.objects[name].size

    def fetch(self, name: str) -> None:
        """Make an object available in `folder`, downloading it if necessary.

        The file's size is verified, and so is its hash if the manifest has been fetched already and lists it.
        A local copy that fails is deleted and downloaded again. If a fresh download fails too, it is deleted
        and SetupError is raised.
        """
        blob, link = self._blob(name), self.folder / name
        wanted = listed_hashes(self.folder).get(name)

        def is_valid() -> bool:
            is_whole = blob.stat().st_size == self.objects[name].size
            return is_whole and (wanted is None or sha256_of(blob) == wanted)

        with self._translate_disk_errors():
            if link.exists() and is_valid():
                return
            for folder in (link.parent, blob.parent):
                make_private_folder(folder)
            with FileLock(blob.with_suffix(".lock"), mode=FILE_MODE):
                # An earlier run's file may have been damaged locally, so download afresh before blaming the
                # store.
                has_leftovers = blob.exists() or blob.with_suffix(".partial").exists()
                for _ in range(1 + has_leftovers):
                    if not blob.exists():
                        self._download(name, blob)
                    if is_valid():
                        with contextlib.suppress(FileExistsError):
                            link.symlink_to(os.path.relpath(blob, link.parent))
                        return
                    blob.unlink()
        raise SetupError(
            f"{self.url}/{name} is damaged: its SHA-256 is not the one in {MANIFEST}. Upload it again."
        )

    def read(self, name: str, start: int, end: int) -> bytes:
        """Return an object's bytes from offset `start` up to but excluding `end`, straight from the store."""
        with self._translate_store_errors(f"{self.url}/{name}"):
            return wait_for_call(self._start_read(name, start, end), READ_TIMEOUT_SECONDS)

    def _start_read(self, name: str, start: int, end: int) -> Future[bytes]:
        return start_call(lambda: bytes(self._store.cat_file(f"{self.url}/{name}", start=start, end=end)))

    def _blob(self, name: str) -> Path:
        return self._root / "blobs" / _key([name, self.objects[name]])

    def _download(self, name: str, blob: Path) -> None:
        partial, size = blob.with_suffix(".partial"), self.objects[name].size
        with open(partial, "ab", opener=private_opener) as file:
            if size > MAX_CHUNK_BYTES:
                log.info(
                    "Downloading %s/%s: %d of %d MB are here", self.url, name, file.tell() / 1e6, size / 1e6
                )
            for chunk in self._chunks(name, file.tell()):
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        if self._list().get(name) != self.objects[name]:
            partial.unlink()
            raise SetupError(f"{self.url}/{name} changed while it was read. Start again once it is uploaded.")
        partial.replace(blob)

    def _chunks(self, name: str, start: int) -> Iterator[bytes]:
        """Download an object from byte offset `start` to its end, and yield the bytes in order.

        The order lets an interrupted download resume at the partial file's length. Several chunks are read at
        once, because one connection is slow. The chunk size adapts to the network's speed, so that only a
        stall reaches the timeout.
        """
        size, chunk_bytes = self.objects[name].size, MIN_CHUNK_BYTES
        window: deque[tuple[float, Future[bytes]]] = deque()
        while window or start < size:
            while start < size and len(window) < CHUNKS_IN_FLIGHT:
                end = min(start + min(chunk_bytes, MAX_CHUNK_BYTES), size)
                window.append((time.monotonic(), self._start_read(name, start, end)))
                start = end
            began, call = window.popleft()
            with self._translate_store_errors(f"{self.url}/{name}"):
                chunk = wait_for_call(call, READ_TIMEOUT_SECONDS)
            speed = len(chunk) / max(time.monotonic() - began, 1e-3)
            chunk_bytes = max(
                MIN_CHUNK_BYTES, min(2 * chunk_bytes, int(speed * CHUNK_SECONDS), MAX_CHUNK_BYTES)
            )
            yield chunk

    def _list(self) -> dict[str, StoredObject]:
        """List the objects in the model's top folder and chat templates folder, by relative path."""

        def entries_in(url: str) -> dict[str, dict[str, Any]]:
            entries = call_for_metadata(lambda: self._store.ls(url, detail=True))
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}

        with self._translate_store_errors(self.url):
            entries = entries_in(self.url)
            if TEMPLATES_FOLDER in entries:
                templates = entries_in(f"{self.url}/{TEMPLATES_FOLDER}")
                entries |= {f"{TEMPLATES_FOLDER}/{name}": entry for name, entry in templates.items()}
        return {
            name: StoredObject(
                entry["size"], str(next((entry[key] for key in VERSION_KEYS if entry.get(key)), ""))
            )
            for name, entry in entries.items()
            if entry["type"] == "file"
        }

    def _list_or_use_saved(self) -> dict[str, StoredObject]:
        """List the store's objects and save the listing, or use the saved one if the store is unreachable."""
        path = self._root / "listing.json"
        try:
            objects = self._list()
        except StoreUnreachableError as error:
            try:
                objects = {
                    name: StoredObject(*entry) for name, entry in json.loads(path.read_bytes()).items()
                }
            except (OSError, ValueError):
                raise error from None
            log.warning("%s Going on with the copy on this host.", error)
            return objects
        with contextlib.suppress(OSError):  # If the disk is unwritable, a later download reports that.
            make_private_folder(self._root)
            with FileLock(path.with_suffix(".lock"), mode=FILE_MODE):
                with open(path.with_suffix(".partial"), "w", opener=private_opener) as file:
                    json.dump(objects, file)
                path.with_suffix(".partial").replace(path)
        return objects

    @contextlib.contextmanager
    def _translate_store_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise SetupError(f"There is nothing at {url}. Check the bucket and the path.") from error
        except PermissionError as error:
            raise SetupError(
                f"The store refused to serve {url} ({reason_of(error)}). Give this process credentials that "
                "may list and read it."
            ) from error
        # Each store's client has errors of its own, which share no narrower base.
        except Exception as error:
            raise StoreUnreachableError(
                f"Cannot read {url} ({reason_of(error)}). Check the store's endpoint, the credentials and "
                "the network."
            ) from error

    @contextlib.contextmanager
    def _translate_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot keep {self.url} in {self._root}: {error.strerror}. "
                "Make room there, or set HF_HOME to another folder."
            ) from error


@cache
def open_stored(url: str) -> StoredModel:
    """Return the model at an object store's URL.

    Each URL is listed once per process, so that the config and the weights belong to the same version.
    """
    return StoredModel(url.rstrip("/"))


def _connect(url: str) -> fsspec.AbstractFileSystem:
    scheme, _, place = url.partition("://")
    login = place.rpartition("@")[0]
    # Text before an @ is normally a login, but it is the container in Azure's URLs, and may be part of a
    # path.
    if "?" in place or ":" in login or (login and "/" not in login and scheme != "az"):
        raise SetupError(
            "MODEL is logged, so its URL takes no password, user or query. Put them in the environment."
        )
    if scheme not in PACKAGES or not place:
        schemes = ", ".join(f"{name}://" for name in PACKAGES)
        raise SetupError(f"MODEL is {url}, but a URL must be one of {schemes} with a bucket and a folder.")
    try:
        return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False)
    except ImportError as error:
        raise SetupError(f"{scheme}:// URLs need a package. Run: pip install {PACKAGES[scheme]}") from error
    except Exception as error:
        raise SetupError(
            f"Cannot open {url} ({reason_of(error)}). Check the store's settings in the environment."
        ) from error


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
