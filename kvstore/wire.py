"""The messages of Fetch and Pull as bytes, with their data kept out of the protobuf library.

It would copy the data three times on the way out and twice on the way in, which halves the rate. So that
one field is written and read here. The bytes are still a valid message of either type.
"""

from collections.abc import Sequence

import grpc

from daybreak.v1 import kvstore_pb2 as pb
from kvstore.frame import Payload

SERVICE = pb.DESCRIPTOR.services_by_name["KvStore"].full_name
_DATA_TAG = pb.PullResponse.DATA_FIELD_NUMBER << 3 | 2  # A field that has a length.


def encode(message: pb.PullResponse, data: Sequence[Payload] = ()) -> bytes:
    start, length = bytearray([_DATA_TAG]), sum(map(len, data))
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return b"".join([start, *data, message.SerializeToString()])


def decode(wire: bytes) -> tuple[pb.PullResponse, memoryview]:
    """Of what `encode` made."""
    start, length = 1, 0
    for shift, byte in enumerate(wire[1:6]):
        start, length = start + 1, length | (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            break
    return pb.PullResponse.FromString(wire[start + length :]), memoryview(wire)[start : start + length]


def call(
    channel: grpc.aio.Channel, request: pb.FetchRequest | pb.PullRequest
) -> "grpc.aio.UnaryStreamCall[bytes, bytes]":
    method = "Fetch" if isinstance(request, pb.FetchRequest) else "Pull"
    start: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/{SERVICE}/{method}")
    return start(request.SerializeToString())
