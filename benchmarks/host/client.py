"""Sends REST requests on bare sockets, so that the client takes little from the cores that the server uses.

An HTTP library that parses each event costs more for a token than the whole server does.
"""

import asyncio
import json
import re
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

from testkit.checkpoints.minimal import WORD_START

TIMEOUT_SECONDS = 600
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_WORD_START = WORD_START.encode()

# Is called with each piece of a response as it arrives.
Listener = Callable[[bytes], None]


class _Response(asyncio.Protocol):
    """Collects the bytes of one response, until the server closes the connection."""

    def __init__(self, listener: Listener | None) -> None:
        self.pieces: list[bytes] = []
        self.closed = asyncio.Event()
        self._listener = listener

    def data_received(self, data: bytes) -> None:
        self.pieces.append(data)
        if self._listener:
            self._listener(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def post(url: str, route: str, body: dict[str, Any], listener: Listener | None = None) -> int:
    """Send one request on a new connection, and return the number of server-sent events in the reply.

    Raise RuntimeError unless the reply reports `body["max_tokens"]` tokens. Cancelling the call closes the
    connection, which cancels the request.
    """
    address, content = urllib.parse.urlsplit(url), json.dumps(body).encode()
    head = (
        f"POST {route} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    transport, response = await asyncio.get_running_loop().create_connection(
        lambda: _Response(listener), address.hostname, address.port
    )
    try:
        transport.write(head.encode() + content)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await response.closed.wait()
    finally:
        transport.abort()
    reply = b"".join(response.pieces)
    counts = re.findall(rb'"completion_tokens": ?(\d+)', reply)
    if not counts or int(counts[-1]) != body["max_tokens"]:
        raise RuntimeError(f"The reply is not whole. It ends with {reply[-400:]!r}")
    return reply.count(b"data: {")


class Arrivals:
    """Counts the tokens that many streams receive, and records the gaps between a stream's arrivals.

    The tokens are counted in the raw bytes, which relies on the words of `testkit.checkpoints.minimal`.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.gaps: list[float] = []  # In seconds. The wait for a stream's first token is not a gap.
        self.decoding = 0  # The streams that have received a second token. The first may come from prefill.

    def reset(self) -> None:
        """Forget the tokens and the gaps so far."""
        self.tokens, self.gaps = 0, []

    def listener(self) -> Listener:
        """Return the listener of one more stream, for `post`."""
        previous, received = 0.0, 0

        def receive(data: bytes) -> None:
            nonlocal previous, received
            if tokens := data.count(_WORD_START):
                now = time.monotonic()
                if received:
                    self.gaps.append(now - previous)
                self.decoding += received < 2 <= received + tokens
                self.tokens += tokens
                previous, received = now, received + tokens

        return receive
