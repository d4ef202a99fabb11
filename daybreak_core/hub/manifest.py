"""Reads daybreak-manifest.json, which lists the SHA-256 of each other file in a model's folder.

`daybreak quantize` writes that manifest.
"""

import json
from pathlib import Path

from daybreak_core.errors import SetupError

MANIFEST, MANIFEST_VERSION = "daybreak-manifest.json", 1
# Holds the hashes of files one folder down, because version 1 of the format allows only plain names in
# `sha256`.
SUBFOLDERS_KEY = "subfolder_sha256"


def listed_hashes(folder: Path) -> dict[str, str]:
    """Return the manifest's SHA-256 of each file by relative path, or {} if the folder has no manifest.

    Raises SetupError if the manifest is unreadable, malformed or from a newer release.
    """
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Let this user read it.") from error
    except (ValueError, RecursionError):
        manifest = None
    match manifest:
        case {"version": int(version)} if version > MANIFEST_VERSION:
            raise SetupError(f"{path} is of version {version}, from a newer Daybreak. Upgrade this one.")
        case {"version": int(), "sha256": dict(hashes)} if hashes and all(map(_is_entry, hashes.items())):
            nested = manifest.get(SUBFOLDERS_KEY, {})
            if isinstance(nested, dict) and all(map(_is_nested_entry, nested.items())):
                # A manifest that was made from a listing of the folder may list the manifest that it
                # replaced.
                return {
                    name: digest.lower() for name, digest in (hashes | nested).items() if name != MANIFEST
                }
    raise SetupError(
        f"{path} is damaged: it needs a `version`, and in `sha256` the hashes of files beside it. "
        "Fetch the model again."
    )


def _is_entry(entry: tuple[str, object]) -> bool:
    name, digest = entry
    return name == Path(name).name and name.isprintable() and isinstance(digest, str)


def _is_nested_entry(entry: tuple[str, object]) -> bool:
    folder, _, name = entry[0].partition("/")
    return folder.isidentifier() and _is_entry((name, entry[1]))
