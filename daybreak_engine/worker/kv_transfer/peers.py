"""Defines what both ends of a KV transfer must agree on: the model, and the headers of the data sent.

Services exchange KV only if their model fingerprints are equal. A fingerprint is a hash that identifies the
weights, quantization and dtypes (see `weights.loader.LoadedModel`).
"""

import logging
from collections.abc import Sequence
from hashlib import sha256

from daybreak_engine.scheduler.request import Request
from daybreak_engine.scheduler.runner_kv import Place
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS

logger = logging.getLogger(__name__)

FINGERPRINT_MISMATCH = (
    "their fingerprints differ, so they have other weights, quantization, dtypes or numerics. "
    "Start them with the same model, --quantization, --dtype, --kv-cache-dtype and release"
)


class FingerprintCheck:
    """Checks that another worker runs the same weights, quantization and dtypes, by comparing fingerprints.

    A warning is logged once for each fingerprint that differs from this worker's.
    """

    def __init__(self, fingerprint: bytes) -> None:
        self._ours = fingerprint
        self._reported: set[bytes] = set()

    def allows(self, fingerprint: bytes, peer: str) -> bool:
        """Return whether a peer's model `fingerprint` equals this worker's, so that they may exchange KV.

        `peer` names the other worker in the warning that a mismatch logs.
        """
        if fingerprint != self._ours and fingerprint not in self._reported:
            self._reported.add(fingerprint)
            message = "This service (%.12s) shares no state with %s (%.12s): %s."
            logger.warning(message, self._ours.hex(), peer, fingerprint.hex(), FINGERPRINT_MISMATCH)
        return fingerprint == self._ours


def block_header(runner: Runner, key: bytes) -> FrameHeader:
    """Return the header (kind, hash and size) with which the full KV block with the hash `key` is sent."""
    return FrameHeader(FrameKind.BLOCK, key, runner.block_bytes)


def state_checkpoint_header(runner: Runner, key: bytes) -> FrameHeader:
    """Return the header (kind, hash and size) with which a checkpoint of recurrent state is sent.

    The checkpoint is the state at the end of the KV block whose hash is `key`.
    """
    return FrameHeader(FrameKind.STATE_CHECKPOINT, key, runner.state_checkpoint_bytes)


def tail_headers(runner: Runner, request: Request, length: int, transfer_id: str) -> list[FrameHeader]:
    """Return the headers of the tail of a KV transfer of the request's first `length` tokens.

    The tail is the final, partial KV block and the recurrent state, each if there is one. Its names are
    private to the transfer, and are not published as cached.
    """
    key = sha256(request.key_chain.tail_key(request.tokens[:length]) + transfer_id.encode()).digest()
    partial_bytes = runner.block_bytes * (length % BLOCK_TOKENS) // BLOCK_TOKENS
    sizes = (FrameKind.BLOCK, partial_bytes), (FrameKind.STATE_CHECKPOINT, runner.state_checkpoint_bytes)
    return [FrameHeader(kind, key, size) for kind, size in sizes if size]


def tail_place(
    kind: FrameKind, pages: Sequence[int], slot: int | None, length: int, page_blocks: int
) -> Place:
    """Return where a request of `length` tokens, with these pages and slot, keeps one part of its tail."""
    if kind is FrameKind.STATE_CHECKPOINT:
        assert slot is not None
        return Place(kind, slot)
    blocks, tokens = divmod(length, BLOCK_TOKENS)
    page, block = divmod(blocks, page_blocks)
    return Place(kind, pages[page] * page_blocks + block, tokens)
