"""Writes hash manifests for test checkpoints, and corrupts files in a way that only a hash detects."""

import hashlib
import json

from daybreak_core.hub.manifest import MANIFEST


def write_manifest(folder):
    files = [path for path in folder.iterdir() if path.name != MANIFEST]
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    (folder / MANIFEST).write_text(json.dumps({"version": 1, "sha256": hashes}))
    return folder / MANIFEST


def flipped(data):
    """Return `data` with one bit flipped near its end, which in a weight file is inside a tensor."""
    return data[:-5] + bytes([data[-5] ^ 1]) + data[-4:]
