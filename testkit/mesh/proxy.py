"""A link that can be cut as a network's is: nothing passes, and nobody is told."""

import asyncio
import contextlib


class Link:
    """Forwards a loopback port to another."""

    def __init__(self, target):
        self._target = target
        self._whole = asyncio.Event()
        self._whole.set()
        self._connections = set()

    async def open(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def cut(self):
        self._whole.clear()

    def mend(self):
        self._whole.set()

    def close(self):
        self._server.close()
        for connection in self._connections:
            connection.cancel()

    async def _connect(self, reader, writer):
        self._connections.add(task := asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            await self._whole.wait()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            with contextlib.closing(far_writer):
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        self._connections.remove(task)

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                await self._whole.wait()
                writer.write(data)
                await writer.drain()
        await self._whole.wait()
        writer.close()
