"""Extends uvicorn's HTTP/1.1 protocol with size and time limits on requests, and ignores `Upgrade`."""

import asyncio
from typing import Literal

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.api.http.connection import SCOPE_KEY, Connection

# For the URL and the headers together. uvicorn sets no limit when it uses httptools.
MAX_HEADER_BYTES = 64 * 1024
# Both are totals, so that a client cannot hold a connection by sending a byte now and then.
HEADER_TIMEOUT_SECONDS = 75
BODY_TIMEOUT_SECONDS = 300
BODY_TIMEOUT_RESPONSE = (
    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"The request's body did not arrive within %d s.\n" % BODY_TIMEOUT_SECONDS
)
OVERSIZE_RESPONSE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"The URL and headers are over the limit of %d bytes.\n" % MAX_HEADER_BYTES
)


class HttpProtocol(HttpToolsProtocol):
    """Serves one HTTP/1.1 connection, with limits on header size and on the time to send a request.

    Also ignores the `Upgrade` header. Java's HttpClient and `curl --http2` send `Upgrade: h2c` with an
    ordinary request. httptools treats the bytes after such a request's headers as another protocol, and so
    drops the body. RFC 9110 lets a server ignore the header, so the request is parsed again without it.

    Each request's ASGI scope gets the `Connection`, through which a stream writes its tokens.
    """

    _header_bytes = 0
    # Bytes received since the last complete head or piece of a body. The parser buffers an unfinished header.
    _buffered_bytes = 0
    # The request line and headers of a request that is about to be parsed again.
    _replayed_head = b""
    # What the client has to send before `_timer` fires.
    _awaited: Literal["headers", "body"] | None = None
    _timer: asyncio.TimerHandle | None = None
    # The unanswered requests before `self.cycle`, if the client pipelines its requests.
    _earlier_cycles: list[RequestResponseCycle]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection, self._earlier_cycles = Connection(transport, self.flow), []
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        for cycle in self._earlier_cycles:  # uvicorn tells only the last, and the others would write on.
            cycle.disconnected = True
        self._connection.on_lost()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.is_writable = False
        super().pause_writing()

    def resume_writing(self) -> None:
        self._connection.is_writable = not self.transport.is_closing()
        super().resume_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._buffered_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse_oversize_headers()
            else:
                # httptools wraps an error from a callback, such as uvicorn's check of the Host header.
                cause = error.__context__ or error
                reason = cause if isinstance(cause, httptools.HttpParserError) else "Unsupported URL"
                self.send_400_response(f"The request is not valid HTTP/1.1: {reason}")
        else:
            # Checked after parsing, which resets the count if these bytes belonged to a body.
            if self._buffered_bytes > MAX_HEADER_BYTES:
                self._refuse_oversize_headers()
        self._update_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[SCOPE_KEY] = self._connection  # type: ignore[literal-required]
        self._header_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._count_header_bytes(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_header_bytes(len(name) + len(value) + len(b": \r\n"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._buffered_bytes = 0
        if not (self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)):
            if self.cycle and not self.cycle.response_complete:
                self._earlier_cycles.append(self.cycle)
            super().on_headers_complete()
            return
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self._replayed_head = b"\r\n".join(lines) + b"\r\n\r\n"

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._replayed_head:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        del self._earlier_cycles[:1]
        super().on_response_complete()
        self._update_timer()

    def _parse(self, data: bytes | memoryview) -> bytes:
        """Feed `data` to the HTTP parser, and return any bytes that must be parsed again.

        The result is empty unless the request has an `Upgrade` header. In that case the result is the
        request's line and headers, without that header, followed by the rest of `data`.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head, self._replayed_head = self._replayed_head, b""
            if head:  # Otherwise it is a CONNECT, which the application refuses.
                # The old parser takes the request for finished, and after `Connection: close` reads no more.
                self.parser = httptools.HttpRequestParser(self)
                return head + data[upgrade.args[0] :]
        return b""

    def _count_header_bytes(self, size: int) -> None:
        self._header_bytes += size
        if self._header_bytes > MAX_HEADER_BYTES:
            raise httptools.HttpParserError  # Stops the parser.

    def _refuse_oversize_headers(self) -> None:
        self.transport.write(OVERSIZE_RESPONSE)
        self.transport.close()

    def _update_timer(self) -> None:
        """Start or stop the timeout that closes the connection if the client sends its request too slowly.

        uvicorn's keep-alive timer is not enough: any byte cancels it, even one that begins no request.
        """
        if self.transport.is_closing():
            self._stop_timer()
        elif self.cycle is None or self.cycle.response_complete:
            self._start_timer("headers", HEADER_TIMEOUT_SECONDS)
        # A pipelined request is not read until the response before it ends, which may be a long stream.
        elif self.cycle.more_body and not self.pipeline:
            self._start_timer("body", BODY_TIMEOUT_SECONDS)
        else:
            self._stop_timer()

    def _start_timer(self, awaited: Literal["headers", "body"], seconds: float) -> None:
        if self._awaited != awaited:
            self._stop_timer()
            self._awaited, self._timer = awaited, self.loop.call_later(seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._awaited = self._timer = None

    def _time_out(self) -> None:
        if self._awaited == "body" and not self.cycle.response_started:
            self.transport.write(BODY_TIMEOUT_RESPONSE)
        self.transport.close()
