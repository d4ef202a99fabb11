"""What both ends of a transfer agree on: who may exchange state, and which frames make it up."""

import logging

import grpc

from daybreak_engine.scheduler.request import Sequence
from daybreak_engine.scheduler.step import Runner
from kvstore.frame import Kind, Label
from kvstore.keys import BLOCK_TOKENS

logger = logging.getLogger(__name__)

# How a pull ends when the sender has had to put the sequence back in its queue.
PREEMPTED = grpc.StatusCode.RESOURCE_EXHAUSTED

MISMATCH = (
    "their fingerprints differ, so they have other weights, quantization, dtypes or numerics. "
    "Start them with the same model, --quantization, --dtype, --kv-cache-dtype and release"
)


class Compatibility:
    """Compares fingerprints, and tells the operator once about each one that differs."""

    def __init__(self, fingerprint: bytes) -> None:
        self._ours = fingerprint
        self._reported: set[bytes] = set()

    def allows(self, fingerprint: bytes, peer: str) -> bool:
        if fingerprint != self._ours and fingerprint not in self._reported:
            self._reported.add(fingerprint)
            message = "This service (%.12s) shares no state with %s (%.12s): %s."
            logger.warning(message, self._ours.hex(), peer, fingerprint.hex(), MISMATCH)
        return fingerprint == self._ours


def block_label(runner: Runner, key: bytes) -> Label:
    return Label(Kind.BLOCK, key, runner.block_bytes)


def snapshot_label(runner: Runner, key: bytes) -> Label:
    return Label(Kind.SNAPSHOT, key, runner.snapshot_bytes)


def tail_labels(runner: Runner, sequence: Sequence, length: int) -> tuple[Label, Label]:
    """The partial block and the slot after `length` tokens. Both always travel, if need be empty."""
    key = sequence.chain.tail_key(sequence.tokens[:length])
    partial_bytes = runner.block_bytes * (length % BLOCK_TOKENS) // BLOCK_TOKENS
    return Label(Kind.BLOCK, key, partial_bytes), Label(Kind.SNAPSHOT, key, runner.snapshot_bytes)
