"""Defines what both ends of a KV transfer agree on: who may exchange state, and which frames carry it.

Services exchange state only if their fingerprints are equal (see `weights.loader.LoadedModel`).
"""

import logging

import grpc

from daybreak_engine.scheduler.request import Request
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import FrameHeader, FrameKind
from kvstore.keys import BLOCK_TOKENS

logger = logging.getLogger(__name__)

# The status with which `Pull` ends when the sender has preempted the request.
PREEMPTED = grpc.StatusCode.RESOURCE_EXHAUSTED

FINGERPRINT_MISMATCH = (
    "their fingerprints differ, so they have other weights, quantization, dtypes or numerics. "
    "Start them with the same model, --quantization, --dtype, --kv-cache-dtype and release"
)


class FingerprintCheck:
    """Compares peers' model fingerprints with this service's, and logs each different one once."""

    def __init__(self, fingerprint: bytes) -> None:
        self._ours = fingerprint
        self._reported: set[bytes] = set()

    def allows(self, fingerprint: bytes, peer: str) -> bool:
        """Return whether state may be exchanged with a peer that has this fingerprint.

        `peer` names it in the log.
        """
        if fingerprint != self._ours and fingerprint not in self._reported:
            self._reported.add(fingerprint)
            message = "This service (%.12s) shares no state with %s (%.12s): %s."
            logger.warning(message, self._ours.hex(), peer, fingerprint.hex(), FINGERPRINT_MISMATCH)
        return fingerprint == self._ours


def block_header(runner: Runner, key: bytes) -> FrameHeader:
    """Return the expected header of the full KV block with this key."""
    return FrameHeader(FrameKind.BLOCK, key, runner.block_bytes)


def state_checkpoint_header(runner: Runner, key: bytes) -> FrameHeader:
    """Return the expected header of the state checkpoint that follows the block with this key."""
    return FrameHeader(FrameKind.STATE_CHECKPOINT, key, runner.state_checkpoint_bytes)


def tail_headers(runner: Runner, request: Request, length: int) -> tuple[FrameHeader, FrameHeader]:
    """Return the headers of the two frames that end a KV transfer of `length` tokens.

    They are the partial block and the recurrent state. Both are always sent, even if empty.
    """
    key = request.key_chain.tail_key(request.tokens[:length])
    partial_bytes = runner.block_bytes * (length % BLOCK_TOKENS) // BLOCK_TOKENS
    return FrameHeader(FrameKind.BLOCK, key, partial_bytes), FrameHeader(
        FrameKind.STATE_CHECKPOINT, key, runner.state_checkpoint_bytes
    )
