"""Moves chunks of KV blocks through Mooncake's transfer engine, over RDMA or Ascend links if present.

The sender copies a chunk into a registered buffer, and its gRPC message says where that is. The receiver
reads the buffer with the engine, and then calls `Release`. The KV cache itself is never registered, so the
engine can reach only data in transit. The receiver verifies checksums, as it does over gRPC.
"""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import mmap
import queue
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import join_address, split_address
from daybreak_core.mesh.node import Node
from daybreak_core.settings import Settings
from kvstore import wire
from kvstore.frame import FrameError, Payload
from kvstore.transport import Transport, Write, describe_chunk, encode_inline
from kvstore.wire import MAX_CHUNK_BYTES, TransferChunk

logger = logging.getLogger(__name__)

NAME = "mooncake"
SEND_BUFFERS = 32
BUFFERS_PER_STREAM = 4
READERS = 4
# After a read from a peer has failed, that peer is asked for plain gRPC for this long.
FALLBACK_SECONDS = 60.0
# The timeout of one read. Mooncake itself waits far longer for a peer whose ports a firewall hides.
READ_SECONDS = 5.0


@dataclass(frozen=True)
class _Buffer:
    address: int
    memory: memoryview


def load_engine(settings: Settings) -> Any:
    """Import and return Mooncake's `TransferEngine` class.

    Raises SetupError if it is not installed, or without --insecure, since it opens unauthenticated ports.
    """
    if not settings.insecure:
        raise SetupError(
            "--kv-transport mooncake opens ports on every interface, with no authentication, and cannot be "
            "confined to one address. Add --insecure on a network that you trust, or use --kv-transport grpc."
        )
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise SetupError(
            f"--kv-transport mooncake cannot load Mooncake's transfer engine ({error}). Install "
            "daybreak[mooncake] or the build for your device, with libibverbs, libnuma and libcurl."
        ) from None
    return TransferEngine


class MooncakeTransport(Transport):
    """Transfers KV data through buffers registered with Mooncake, with gRPC as the fallback."""

    def __init__(self, settings: Settings, node: Node) -> None:
        self._node = node
        self._engine = load_engine(settings)()
        host, _ = split_address(node.address, "--advertise")
        self._memory = mmap.mmap(-1, (SEND_BUFFERS + READERS) * MAX_CHUNK_BYTES)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        protocol = "ascend" if settings.device == "npu" else "rdma"  # Without such a card, Mooncake uses TCP.
        if self._engine.initialize(host, "P2PHANDSHAKE", protocol, "") or self._engine.register_memory(
            start, len(self._memory)
        ):
            raise SetupError(
                "Mooncake's transfer engine did not start. See its log, or use --kv-transport grpc."
            )
        self._segment = join_address(host, self._engine.get_rpc_port())
        logger.warning(
            "Mooncake listens on all interfaces, with no authentication or encryption. Whoever reaches "
            "this host can read and change KV blocks in transit."
        )
        buffers = [
            _Buffer(start + offset, memoryview(self._memory)[offset : offset + MAX_CHUNK_BYTES])
            for offset in range(0, len(self._memory), MAX_CHUNK_BYTES)
        ]
        self._free = deque(buffers[:SEND_BUFFERS])
        self._receive_buffers: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for buffer in buffers[SEND_BUFFERS:]:
            self._receive_buffers.put(buffer)
        self._readers = ThreadPoolExecutor(READERS, "mooncake")
        self._tickets = itertools.count(1)
        self._unread: dict[int, tuple[_Buffer, asyncio.Event]] = {}
        self._grpc_until: dict[str, float] = {}

    def preferred_for(self, address: str) -> str:
        now = time.monotonic()
        self._grpc_until = {peer: until for peer, until in self._grpc_until.items() if until > now}
        return "" if address in self._grpc_until else NAME

    async def send(self, chunks: AsyncIterator[TransferChunk], write: Write, asked: str) -> None:
        if asked != NAME:
            return await super().send(chunks, write, asked)
        tickets: deque[int] = deque()
        try:
            async for chunk in chunks:
                await self._wait_for_reads(tickets, BUFFERS_PER_STREAM - 1)
                # Send inline, because another stream's receiver may never free its buffers.
                if not self._free:
                    await write(*encode_inline(chunk))
                    continue
                buffer = self._free.popleft()
                tickets.append(ticket := next(self._tickets))
                self._unread[ticket] = buffer, asyncio.Event()
                _fill(buffer, chunk)
                message, size = describe_chunk(chunk)
                message.remote_buffer.CopyFrom(
                    pb.RemoteBuffer(segment=self._segment, address=buffer.address, ticket=ticket)
                )
                await write(wire.encode(message), size)
            await self._wait_for_reads(tickets, 0)
        finally:
            for ticket in tickets:
                self.release(ticket)

    async def receive(self, address: str, message: pb.PullResponse, data: Payload) -> TransferChunk:
        if message.HasField("remote_buffer"):
            size, loop = sum(piece.size for piece in message.pieces), asyncio.get_running_loop()
            read = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_SECONDS):
                    read = await loop.run_in_executor(self._readers, self._read, message.remote_buffer, size)
            if read is None:
                self._grpc_until[address] = time.monotonic() + FALLBACK_SECONDS
                raise FrameError(
                    f"Mooncake cannot read from {message.remote_buffer.segment}, so gRPC takes over"
                )
            stub = KvStoreStub(self._node.channels.get(address))
            await stub.Release(pb.ReleaseRequest(ticket=message.remote_buffer.ticket))
            data = read
        return await super().receive(address, message, data)

    def release(self, ticket: int) -> None:
        with contextlib.suppress(KeyError):
            buffer, is_read = self._unread.pop(ticket)
            self._free.append(buffer)
            is_read.set()

    async def _wait_for_reads(self, tickets: deque[int], left: int) -> None:
        """Wait until the receiver has read all but the newest `left` of a stream's send buffers.

        `tickets` holds the buffers' ids, oldest first. The ids that were waited for are removed.
        """
        while len(tickets) > left:
            if unread := self._unread.get(tickets[0]):
                await unread[1].wait()
            tickets.popleft()

    def _read(self, remote_buffer: pb.RemoteBuffer, size: int) -> bytes | None:
        """Return `size` bytes from a peer's buffer, or None if the read fails. This blocks."""
        buffer = self._receive_buffers.get()
        try:
            if size > len(buffer.memory):
                return None
            if size and self._engine.transfer_sync_read(
                remote_buffer.segment, buffer.address, remote_buffer.address, size
            ):
                return None
            return bytes(buffer.memory[:size])
        finally:
            self._receive_buffers.put(buffer)


def _fill(buffer: _Buffer, chunk: TransferChunk) -> None:
    offset = 0
    for piece in chunk:
        buffer.memory[offset : offset + len(piece.data)] = piece.data
        offset += len(piece.data)
