"""Stands between a client's socket and uvicorn: declines offers to upgrade, and drops requests that never end.

Java's client and `curl --http2` offer `Upgrade: h2c` on ordinary POSTs. With httptools, uvicorn delivers such a
request without its body. With h11 it does not, but every request takes a fifth more CPU.

A WebSocket's handshake is not declined. Its socket leaves uvicorn, which would cut it off at the start of a drain.
"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loopstop.config import ConfigSource

MAX_HEAD = 2**20  # bytes
GRACE = 1.0  # seconds in which the app can answer a stalled upload with an error, before its connection is closed

_CONNECTION_HEADER = re.compile(rb"\r\n(proxy-)?connection *:[^\r]*", re.IGNORECASE)
_WEBSOCKET = re.compile(rb"GET [^\r]*(\r\n[^\r]+)*\r\nupgrade: *websocket *(\r\n[^\r]+)*\r\n\r\n", re.IGNORECASE)
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nInvalid HTTP request received."


class FrontProtocol(asyncio.Protocol):
    """Passes everything on to uvicorn but the `Connection` header of an offer. The app still sees `Upgrade`."""

    def __init__(
        self,
        source: ConfigSource,
        websocket: Callable[[], asyncio.Protocol],
        transports: set[asyncio.Transport],
        **for_uvicorn: Any,
    ) -> None:
        """`transports` is kept up to date with the server's open connections."""
        self._source, self._websocket, self._transports = source, websocket, transports
        self._server: asyncio.Protocol = HttpToolsProtocol(**for_uvicorn)
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._held = b""  # until the head is complete
        self._is_websocket = False
        self._in_head = False
        self._header_count = 0
        self._in_request = False
        self._received_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._transports.add(transport)
        self._joining = _HeadJoiningTransport(transport)
        self._server.connection_made(cast(asyncio.Transport, self._joining))

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._transport)
        self._server.connection_lost(exc)
        if self._timer:
            self._timer.cancel()
        del self._parser  # a reference cycle

    def pause_writing(self) -> None:
        self._server.pause_writing()

    def resume_writing(self) -> None:
        self._server.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._is_websocket:
            self._server.data_received(data)
            return
        self._held += data
        if not self._parse(data) or (self._in_head and len(self._held) > MAX_HEAD):
            self._transport.write(_BAD_REQUEST)
            self._transport.close()
        elif not self._in_head:
            data, self._held = self._held, b""
            self._server.data_received(data)
        if self._in_request:
            self._received_at = time.monotonic()
            if not self._timer:
                self._close_if_stalled()

    def on_message_begin(self) -> None:
        self._in_request, self._in_head, self._header_count = True, True, 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1

    def on_headers_complete(self) -> None:
        self._in_head = False

    def on_message_complete(self) -> None:
        self._in_request = False

    def _close_if_stalled(self) -> None:
        """uvicorn would wait for ever: in a head, in the body of an operator's page, or in one that was refused."""
        self._timer, now = None, time.monotonic()
        if not self._in_request or self._transport.is_closing():
            return
        if not self._transport.is_reading():  # the client is waiting for us
            self._received_at = now
        if (left := self._received_at + self._source.current.upstream_timeout + GRACE - now) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._close_if_stalled)
        else:
            self._transport.abort()

    def _parse(self, data: bytes) -> bool:
        """Whether this is valid HTTP, and no request for a tunnel."""
        while True:
            try:
                self._parser.feed_data(data)
                return True
            except httptools.HttpParserUpgrade as offer:
                if self._parser.get_method() == b"CONNECT":
                    return False
                if _WEBSOCKET.match(self._held):
                    self._hand_over()
                    return True
                data = self._decline(data[offer.args[0] :])
            except httptools.HttpParserError:
                return False

    def _hand_over(self) -> None:
        self._joining.is_given_up = self._is_websocket = True
        self._server.connection_lost(None)
        self._server = self._websocket()
        self._server.connection_made(cast(asyncio.Transport, _FrameJoiningTransport(self._transport)))

    def _decline(self, rest: bytes) -> bytes:
        """Edit the head that is held before `rest`. Returns the request for a new parser, to find where it ends."""
        held = self._held.removesuffix(rest)
        before = held.rsplit(b"\r\n", self._header_count + 2)[0]  # may include the end of an earlier request
        connection = b"" if self._parser.should_keep_alive() else b"\r\nconnection: close"
        plain = _CONNECTION_HEADER.sub(connection, held[len(before) :]) + rest
        self._held, self._parser = before + plain, httptools.HttpRequestParser(self)
        return b"POST / HTTP/1.1" + plain


class _HeadJoiningTransport:
    """Sends a response's head together with the start of its body, which saves a packet and a system call.

    uvicorn writes a head at once. This keeps it until the next write, or until the event loop's next turn.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_given_up = False  # uvicorn no longer has the socket, so it must not close it
        self._head: bytes | bytearray = b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing  # asked for each response, and `__getattr__` is slow

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif data[:12] == b"HTTP/1.1 200":
            self._head = bytes(data)
            self._call_soon(self._flush)
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        if not self.is_given_up:
            self._transport.close()

    def _flush(self) -> None:
        head, self._head = self._head, b""
        if head and not self._transport.is_closing():
            self._transport.write(head)


class _FrameJoiningTransport(_HeadJoiningTransport):
    """Sends the frames of one turn of the event loop together. A system call costs more than the rest of an event."""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = bytearray()
            self._call_soon(self._flush)
        self._head += data
