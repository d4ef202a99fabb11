"""Selections behave as sets of bytes, and any shard can be put together from any others that cover it."""

import numpy as np
import pytest

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import FrameError, FrameKind
from kvstore.shards import Selection, Shard, ShardMap, join_shares, read_selections, write_selections

BLOCK = FrameKind.BLOCK


def selection_of(mask):
    return Selection.of(len(mask), [(n, n + 1) for n in np.flatnonzero(mask).tolist()])


@pytest.mark.parametrize("seed", range(40))
def test_a_shard_is_put_together_from_others_with_each_byte_fetched_once(seed):
    rng = np.random.default_rng(seed)
    whole, tokens = int(rng.integers(1, 40)), int(rng.integers(1, 33))
    frame = rng.integers(256, size=(whole, tokens), dtype=np.uint8)
    wanted, *held = rng.random((5, whole)) < rng.uniform(0.3, 0.9)
    wanted[0] = held[0][0] = True
    shards = ShardMap([Shard({BLOCK: selection_of(mask)}) for mask in held])
    if (wanted & ~np.any(held, axis=0)).any():
        with pytest.raises(FrameError):
            shards.plan(BLOCK, 0, selection_of(wanted), seed)
        return
    shares = shards.plan(BLOCK, 0, selection_of(wanted), seed)
    parts = []
    for share in shares:
        [asked] = read_selections(write_selections({BLOCK: share.in_shard})).values()
        parts.append(asked.take(frame[held[shards.shards.index(share.shard)]].tobytes()))
    assert bytes(join_shares(shares, parts)) == frame[wanted].tobytes()
    assert sum(map(len, parts)) == frame[wanted].size


@pytest.mark.parametrize(
    "fields",
    [
        {"whole": 0},
        {"bounds": [4, 2]},
        {"bounds": [0, 9]},
        {"bounds": [0, 4, 3, 5]},
        {"bounds": [1]},
        {"kind": 9},
    ],
)
def test_a_malformed_selection_is_refused(fields):
    with pytest.raises(ValueError):
        read_selections([pb.Selection(**{"kind": BLOCK, "whole": 8} | fields)])
