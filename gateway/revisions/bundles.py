"""Downloads and loads a worker's bundle: its model's tokenizer, chat template and configuration files.

Bundles are fetched only from workers whose registrations in Redis are signed with the mesh token, the secret
that all services share.
"""

import asyncio
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from daybreak.v1.revision_pb2 import FetchBundleRequest
from daybreak.v1.revision_pb2_grpc import BundlesStub
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.hub.bundle import MAX_BYTES, Bundle, bundle_digest, unpack_bundle
from daybreak_core.mesh.membership import Member
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from gateway.revisions.revision import Revision

# Enough for a large tokenizer over an edge's uplink.
FETCH_SECONDS = 300


async def fetch_bundle(node: Node, worker: Member) -> Bundle:
    """Download the tokenizer, chat template and configuration files of a worker's model, by file name.

    Raises SetupError if they are too large, or do not match the digest that the worker announced.
    """
    pieces: dict[str, list[bytes]] = defaultdict(list)
    size = 0
    call = BundlesStub(node.channels.get(worker.address)).FetchBundle(
        FetchBundleRequest(), timeout=FETCH_SECONDS
    )
    try:
        async for piece in call:
            pieces[piece.name].append(piece.data)
            if (size := size + len(piece.name) + len(piece.data)) > MAX_BYTES:
                raise SetupError(f"Its tokenizer and configuration are over {MAX_BYTES >> 20} MiB.")
    finally:
        call.cancel()
    bundle = {name: b"".join(parts) for name, parts in pieces.items()}
    if await asyncio.to_thread(bundle_digest, bundle) != worker.bundle:
        raise SetupError("Its files are not those that its record names. Restart it.")
    return bundle


def open_bundle(
    bundle: Bundle,
    worker: Member,
    settings: Settings,
    new_revision: Callable[[Settings, Model, str], Revision],
) -> Revision:
    """Build a Revision from the tokenizer and configuration files (`bundle`) downloaded from `worker`.

    This is slow, so call it in a thread. Where the files specify no chat template or parser, those of
    `settings` apply. The model's context length is the architecture's maximum, lowered to
    `settings.max_model_len` if that is set.
    """
    with tempfile.TemporaryDirectory(prefix="daybreak-") as folder:
        limit = settings.max_model_len
        settings = replace(settings, served_model_name=worker.model, max_model_len=None)
        settings = unpack_bundle(bundle, Path(folder), settings)
        # A sliding window is checked against the context that the worker serves.
        model = open_model(replace(settings, max_model_len=worker.max_model_len or None))
        positions = model.architecture.max_positions
        model = replace(model, max_model_len=min(positions, limit or positions))
        return new_revision(settings, model, worker.revision)
