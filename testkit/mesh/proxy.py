"""Implements a TCP proxy that can simulate a network partition."""

import asyncio
import contextlib


class TcpProxy:
    """Forwards a loopback port to another. While it is cut, no data passes and neither end is told."""

    def __init__(self, target):
        self._target = target
        self._connected = asyncio.Event()
        self._connected.set()
        self._connections = set()

    async def open(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def cut(self):
        self._connected.clear()

    def mend(self):
        self._connected.set()

    def close(self):
        self._server.close()
        for connection in self._connections:
            connection.cancel()

    async def _connect(self, reader, writer):
        self._connections.add(task := asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            await self._connected.wait()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        self._connections.remove(task)

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                await self._connected.wait()
                writer.write(data)
                await writer.drain()
        await self._connected.wait()
        writer.close()
