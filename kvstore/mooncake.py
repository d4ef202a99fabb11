"""Wraps Mooncake's transfer engine, which reads a peer's memory over RDMA, Ascend links or TCP.

`MooncakeTransport` moves frames in the stored format. The sender copies a chunk into a registered buffer, and
its gRPC message says where that is. The receiver reads the buffer, calls `Release`, and verifies checksums as
it does over gRPC.

Workers whose KV caches have the same layout skip those buffers, and read each other's pages with the same
engine (see `daybreak_engine.kv_agent.direct`).
"""

import asyncio
import contextlib
import ctypes
import itertools
import logging
import mmap
import os
import queue
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from daybreak.v1 import kvstore_pb2 as pb
from daybreak.v1.kvstore_pb2_grpc import KvStoreStub
from daybreak_core.errors import SetupError
from daybreak_core.mesh.addresses import join_address, split_address
from daybreak_core.mesh.rpc import Channels
from daybreak_core.settings import Settings
from kvstore import wire
from kvstore.frame import FrameError, Payload
from kvstore.transport import FALLBACK_SECONDS, Transport, Write, describe_chunk, encode_inline
from kvstore.wire import MAX_CHUNK_BYTES, TransferChunk

logger = logging.getLogger(__name__)

SEND_BUFFERS = 32
BUFFERS_PER_STREAM = 4
READERS = 4
# How long a read may take before its request goes on without it. Mooncake itself waits far longer for a peer
# whose ports a firewall hides.
READ_SECONDS = 5.0
# When Mooncake's own timeout ends a call, the read goes on unseen, and may write long afterwards. So that
# timeout is put out of reach, and a call returns only when its read has ended or its connection has failed.
_MOONCAKE_TIMEOUT_SECONDS = 30 * 24 * 3600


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


class MooncakeEngine:
    """Owns a process's Mooncake engine, and the threads that call it.

    `address` is where peers call this process, and `device` its device's type. `enter_device` is called on
    each of those threads, because Mooncake's Ascend transport takes its device from the calling thread.
    """

    def __init__(
        self, settings: Settings, address: str, device: str, enter_device: Callable[[], None] = lambda: None
    ) -> None:
        # Without an RDMA card, Mooncake uses TCP. Its Ascend build can talk only to others of its kind.
        self.protocol = "ascend" if device == "npu" else "rdma"
        self.threads = ThreadPoolExecutor(READERS, "mooncake", enter_device)
        os.environ["MC_TRANSFER_TIMEOUT"] = str(_MOONCAKE_TIMEOUT_SECONDS)
        self._engine = self.threads.submit(load_engine(settings)).result()
        host, _ = split_address(address, "--advertise")
        self._set_up(self._engine.initialize, host, "P2PHANDSHAKE", self.protocol, "")
        self.segment = join_address(host, self._engine.get_rpc_port())  # The name by which peers read.
        self._failed_until: dict[str, float] = {}
        logger.warning(
            "Mooncake listens on all interfaces, with no authentication or encryption. Whoever reaches "
            "this host can read and change KV blocks, in transit and in the KV cache."
        )

    def register(self, address: int, size: int) -> None:
        """Let peers read this memory, and this process read into it. Raise SetupError if that fails."""
        self._set_up(self._engine.register_memory, address, size)

    def read(self, segment: str, targets: list[int], sources: list[int], sizes: list[int]) -> bool:
        """Copy ranges of a peer's memory to this process's, and return whether that succeeded.

        This blocks. Call it on one of `threads`.
        """
        return not self._engine.batch_transfer_sync_read(segment, targets, sources, sizes)

    def reaches(self, address: str) -> bool:
        """Return False if a read from the peer whose gRPC port is `address` has failed lately."""
        now = time.monotonic()
        self._failed_until = {peer: until for peer, until in self._failed_until.items() if until > now}
        return address not in self._failed_until

    def give_up(self, address: str, segment: str) -> str:
        """Leave the peer at `address` to gRPC for a while, and return the reason, for the log."""
        self._failed_until[address] = time.monotonic() + FALLBACK_SECONDS
        return f"Mooncake cannot read from {segment}, so gRPC takes over"

    def _set_up(self, function: Callable[..., int], *arguments: object) -> None:
        if self.threads.submit(function, *arguments).result():
            raise SetupError(
                "Mooncake's transfer engine did not start. See its log, or use --kv-transport grpc."
            )


class MooncakeTransport(Transport):
    """Transfers KV data through buffers registered with Mooncake, with gRPC as the fallback."""

    def __init__(self, engine: MooncakeEngine, channels: Channels) -> None:
        self._engine, self._channels = engine, channels
        self._name = f"mooncake/{engine.protocol}"
        self._memory = mmap.mmap(-1, (SEND_BUFFERS + READERS) * MAX_CHUNK_BYTES)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        engine.register(start, len(self._memory))
        buffers = [
            _Buffer(start + offset, memoryview(self._memory)[offset : offset + MAX_CHUNK_BYTES])
            for offset in range(0, len(self._memory), MAX_CHUNK_BYTES)
        ]
        self._free = deque(buffers[:SEND_BUFFERS])
        self._receive_buffers: queue.SimpleQueue[_Buffer] = queue.SimpleQueue()
        for buffer in buffers[SEND_BUFFERS:]:
            self._receive_buffers.put(buffer)
        self._tickets = itertools.count(1)
        self._unread: dict[int, tuple[_Buffer, asyncio.Event]] = {}

    def preferred_for(self, address: str) -> str:
        return self._name if self._engine.reaches(address) else ""

    async def send(self, chunks: AsyncIterator[TransferChunk], write: Write, asked: str) -> None:
        if asked != self._name:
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
                    pb.RemoteBuffer(segment=self._engine.segment, address=buffer.address, ticket=ticket)
                )
                await write(wire.encode(message), size)
            await self._wait_for_reads(tickets, 0)
        finally:
            for ticket in tickets:
                self.release(ticket)

    async def receive(self, address: str, message: pb.FetchResponse, data: Payload) -> TransferChunk:
        if message.HasField("remote_buffer"):
            size, loop = sum(piece.size for piece in message.pieces), asyncio.get_running_loop()
            read = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(READ_SECONDS):
                    read = await loop.run_in_executor(
                        self._engine.threads, self._read, message.remote_buffer, size
                    )
            if read is None:
                raise FrameError(self._engine.give_up(address, message.remote_buffer.segment))
            stub = KvStoreStub(self._channels.get(address))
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
            if size and not self._engine.read(
                remote_buffer.segment, [buffer.address], [remote_buffer.address], [size]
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
