"""Gives a route two things that ASGI lacks: writing without a task switch, and a notice of a disconnect.

`HttpProtocol` makes a `Connection` for each client, and puts it in the ASGI scope of each request.
"""

import asyncio

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.flow_control import FlowControl

from gateway.interrupt import Interrupt, InterruptScope

SCOPE_KEY = "daybreak.connection"


class ClientLeft(HTTPException):
    """Raised to abort a request handler when the client has disconnected. Nobody receives the response."""

    def __init__(self) -> None:
        super().__init__(400, "The client closed the connection.")


class Connection:
    """Represents one client's HTTP/1.1 connection, for the route that is answering on it."""

    __slots__ = ("_flow", "_interrupt", "_is_lost", "_transport", "is_writable")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport, self._flow = transport, flow
        self._is_lost = False
        # Whether the client is connected, and has read enough for the transport to take more.
        self.is_writable = True
        self._interrupt = Interrupt(ClientLeft)

    def write_chunk(self, data: bytes) -> None:
        """Send a piece of a response's body at once. Check `is_writable` first.

        The response must have begun, with `Transfer-Encoding: chunked`, and no ASGI `send` may be waiting.
        """
        if data:  # An empty chunk would end the response.
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def while_connected(self) -> InterruptScope:
        """Return an async context manager that cancels its block and raises ClientLeft on a disconnect.

        Raises ClientLeft at once if the client has already left. Read the request's body first.
        """
        if self._is_lost:
            raise ClientLeft
        self._flow.resume_reading()  # uvicorn stops reading after a large body, and would miss the end.
        return self._interrupt.scope()

    def on_lost(self) -> None:
        self._is_lost, self.is_writable = True, False
        self._interrupt.fire()
