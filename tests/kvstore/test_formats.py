import contextlib
import random
from hashlib import sha256

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import kvstore.wire
from daybreak.v1.kvstore_pb2 import FetchResponse
from kvstore import wire
from kvstore.frame import FrameError, FrameHeader, FrameKind
from kvstore.keys import ImageSpan, KeyChain, embeddings_key
from kvstore.wire import FrameAssembler, Piece, pack

TOKENS = np.arange(100, dtype=np.int32)


def chain(tokens=TOKENS, fingerprint=b"f", tenant="t", images=()):
    result = KeyChain(fingerprint, tenant, images)
    result.extend(tokens)
    return result


def test_keys_are_as_documented():
    root = sha256(b"daybreak block key 1" + b"\1\0\0\0f" + b"\1\0\0\0t").digest()
    first = sha256(root + b"\x80\0\0\0" + TOKENS[:32].tobytes()).digest()
    image = b"\1\0\0\0d" + b"\x28\0\0\0" + b"\5\0\0\0"
    second = sha256(first + b"\x80\0\0\0" + TOKENS[32:64].tobytes() + image).digest()
    assert chain(images=[ImageSpan(b"d", 40, 5)]).keys[:2] == [first, second]
    parts = b"\1\0\0\0f" + b"\1\0\0\0t" + b"\1\0\0\0d"
    assert embeddings_key(b"f", "t", b"d") == sha256(b"daybreak embeddings key 1" + parts).digest()


def test_a_difference_changes_its_own_key_and_every_later_one():
    for other, shared in [
        (chain(), 3),
        (chain(fingerprint=b"g"), 0),
        (chain(tenant="u"), 0),
        (chain(fingerprint=b"ft", tenant=""), 0),
        (chain(np.where(TOKENS == 63, 0, TOKENS)), 1),
        (chain(images=[ImageSpan(b"d", 64, 10)]), 2),
    ]:
        assert chain().shared_blocks(other) == len(set(chain().keys) & set(other.keys)) == shared


def test_a_tail_key_names_one_length():
    keys = {chain().tail_key(TOKENS[:length]) for length in range(1, 101)}
    assert len(keys - set(chain().keys)) == 100


def test_the_header_is_as_documented():
    fields = b"DBKV" + b"\1\0" + b"\2\0" + b"k" * 32 + b"\3\0\0\0\0\0\0\0"
    checksum = xxh3_64_intdigest(fields + b"abc").to_bytes(8, "little")
    assert FrameHeader(FrameKind.STATE_CHECKPOINT, b"k" * 32, 3).encode(b"abc") == fields + checksum


def test_every_flipped_bit_is_caught():
    header = FrameHeader(FrameKind.BLOCK, b"k" * 32, 8)
    frame = header.encode(b"12345678") + b"12345678"
    for bit in range(len(frame) * 8):
        damaged = (int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))
        with pytest.raises(FrameError):
            list(FrameAssembler([header]).feed([Piece(header=damaged[:-8], data=damaged[-8:])]))


@pytest.mark.parametrize("seed", range(30))
def test_frames_survive_any_cutting_and_a_lost_piece_lets_nothing_wrong_through(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(kvstore.wire, "PIECE_BYTES", rng.randint(1, 40))
    sizes = [rng.choice([0, 1, 40, rng.randrange(200)]) for _ in range(6)]
    frames = [(FrameHeader(FrameKind.BLOCK, rng.randbytes(32), size), rng.randbytes(size)) for size in sizes]
    pieces = [piece for chunk in pack(frames) for piece in chunk]
    assembler = FrameAssembler(header for header, _ in frames)
    assert list(assembler.feed(pieces)) == frames
    assert assembler.complete

    del pieces[rng.randrange(len(pieces))]
    assembler, received = FrameAssembler(header for header, _ in frames), []
    with contextlib.suppress(FrameError):
        received.extend(assembler.feed(pieces))
    assert received == frames[: len(received)]
    assert not assembler.complete


@pytest.mark.parametrize("size", [0, 1, 127, 128, 1 << 14, (1 << 21) + 5])
def test_messages_are_what_protobuf_reads(size):
    data, message = (
        random.Random(size).randbytes(size),
        FetchResponse(pieces=[{"header": b"h", "size": size}]),
    )
    encoded = wire.encode(message, [data[:3], memoryview(data)[3:]])
    assert wire.decode(encoded) == (message, data)
    assert FetchResponse.FromString(encoded) == FetchResponse(pieces=message.pieces, data=data)
