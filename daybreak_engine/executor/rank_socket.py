"""Implements the connection between a worker and one of its ranks, and its handshake.

A message is a msgpack map. It may hold msgspec structs, and numpy arrays, which travel as their raw bytes.
"""

import hashlib
import socket
import struct
import threading
from collections.abc import Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TypeVar

import msgspec
import numpy as np

from daybreak_core.settings import Settings

T = TypeVar("T")
Message = dict[str, Any]
RankSocketError = (OSError, EOFError, AuthenticationError)

# Raise it when a rank of an older version would misread a message or a collective.
VERSION = 6
_ARRAY = 1  # The msgpack extension type of a numpy array.
PING_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # After this long without a message, the other side counts as frozen or cut off.
SILENCE_WHILE_LOADING_SECONDS = 120.0  # Importing or initializing a library may hold a rank's GIL for long.

# The settings that shape a step or a collective, on which all hosts of a worker must agree.
# Weights and quantization are compared separately, by fingerprint.
_SHARED_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "nnodes",
    "device",
    "backend",
    "kv_cache_dtype",
    "max_model_len",
    "enforce_eager",
)


class RankSocket:
    """Sends and receives messages on a TCP connection, after both ends have proved that they know `token`.

    Any thread may send, but only one thread may receive. Nothing is ever pickled.
    """

    def __init__(self, connected: socket.socket, token: str, *, is_worker: bool) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A message that stops half-way raises BlockingIOError.
        connected.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(SILENCE_SECONDS), 0)
        )
        self.local_host: str = connected.getsockname()[0]
        self._socket, self._sending = connected, threading.Lock()
        self._connection = Connection(connected.dup().detach())
        key = hashlib.sha256(f"ranks {token}".encode()).digest()
        try:
            for step in (deliver_challenge, answer_challenge)[:: 1 if is_worker else -1]:
                step(self._connection, key)
        except BaseException:
            self.close()
            raise

    def send(self, message: Message | bytes) -> None:
        data = message if isinstance(message, bytes) else encode(message)
        with self._sending:
            self._connection.send_bytes(data)

    def receive(self, seconds: float | None = None) -> Message | None:
        """Return the next message, or None if none arrives within `seconds`.

        With `seconds=None`, wait without limit. A closed connection raises one of `RankSocketError`.
        """
        return decode(self._connection.recv_bytes()) if self._connection.poll(seconds) else None

    def is_readable(self) -> bool:
        """Return whether a message has arrived or the other side has disconnected, without blocking."""
        return self._connection.poll()

    def close(self) -> None:
        """Shut the connection down, which wakes any threads that are sending or receiving."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return  # The other side has already closed it.


def _encode_value(value: object) -> object:
    """Convert a value that msgpack has no type for.

    An array becomes an extension: a 16-bit length, a header of that length with the dtype and the shape, and
    the elements.
    """
    if isinstance(value, np.ndarray):
        header = msgspec.msgpack.encode((value.dtype.str, value.shape))
        return msgspec.msgpack.Ext(_ARRAY, b"".join([len(header).to_bytes(2), header, value.tobytes()]))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A message cannot hold a {type(value).__name__}.")


def _decode_array(_: int, data: memoryview) -> object:
    start = 2 + int.from_bytes(data[:2])
    dtype, shape = msgspec.msgpack.decode(data[2:start])
    return np.frombuffer(data[start:], dtype).reshape(shape).copy()  # The copy is aligned, and writable.


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_value)


def decode(data: bytes) -> Message:
    """Deserialize a message that `encode` serialized. Its structs come back as dicts: see `struct_of`."""
    message: Message = msgspec.msgpack.decode(data, ext_hook=_decode_array)
    return message


def struct_of(value: object, kind: type[T]) -> T:
    """Convert a value of a decoded message back to the struct of type `kind` that it was sent as."""
    return msgspec.convert(value, kind, dec_hook=lambda _, array: array)


def handshake_settings(settings: Settings) -> Message:
    """Return the protocol version and the flags that must be equal on all hosts of one worker.

    Each key is the name that an error message uses for the value, such as "--tensor-parallel-size".
    """
    values = {name: getattr(settings, name) for name in _SHARED_SETTINGS} | settings.batch_limits._asdict()
    flags = {"--" + name.replace("_", "-"): value for name, value in values.items()}
    # The ranks capture their graphs together, and the shapes with drafts depend on this.
    drafts = settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0
    return {"the protocol version": VERSION} | flags | {"num_speculative_tokens": drafts}


def describe_mismatch(own: Message, other: Message) -> str | None:
    """Describe the first difference between two hosts' `handshake_settings`, or return None if they agree."""
    for name, value in own.items():
        if other.get(name) != value:
            return f"{name} is {other.get(name)} there, and {value} on the first host"
    return None
