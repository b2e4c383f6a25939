"""The response to the client: begun as late as possible, and kept alive while its answer is held."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from loopstop import frameworks
from loopstop.dialects.base import Dialect
from loopstop.dialects.reader import Reader
from loopstop.engine.ports import Reply
from loopstop.guard.records import Shown
from loopstop.proxy.http.asgi import Send
from loopstop.proxy.http.upstream import Headers

KEEP_ALIVE_SECONDS = 5.0
JSON = ((b"content-type", b"application/json"),)


def stream_headers(content_type: bytes = b"text/event-stream") -> Headers:
    return (b"content-type", content_type), (b"cache-control", b"no-cache")


class KeptAlive(ABC):
    """The engine's `Sink`, as far as it is the same for each transport."""

    def __init__(self, keep_alive: Callable[[bool], bytes]) -> None:
        """`keep_alive` is told whether part of the answer has passed, and returns the bytes to send."""
        self.reply: Reply | None = None
        self.shown: Callable[[], Shown] | None = None
        self.begun = False
        self.stream: Reader | None = None
        self._keep_alive = keep_alive
        self._timer: asyncio.TimerHandle | None = None
        self._pinging: asyncio.Task[None] | None = None

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Send part of a stream, and stop keeping it alive."""

    async def pass_on(self, reader: Reader) -> int:
        """Send the events that the reader lets pass. Returns their size."""
        self.stream, events = reader, reader.take()
        await self.write(events)
        return len(events)

    def keep_alive(self) -> None:
        """Bytes of a stream are being held back. Until more pass, send a keep-alive now and then."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._ping)

    def stop_keeping_alive(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._pinging:
            self._pinging.cancel()
            self._pinging = None

    def with_late_headers(self, dialect: Dialect, events: bytes) -> bytes:
        """For an ending of ours that no header can announce, as on a WebSocket or in a stream that has begun."""
        headers = _headers_for(self.shown()) if self.shown else []
        return dialect.with_headers(events, {name.decode(): value.decode() for name, value in headers})

    def close(self) -> None:
        """Drop the reference to the turn, so that it is freed at once and not by the garbage collector."""
        if self._timer:
            self.stop_keeping_alive()
        self.shown = None

    def _ping(self) -> None:
        self.stop_keeping_alive()
        self._pinging = asyncio.create_task(self._write(self._keep_alive(self.stream is not None)))
        self.keep_alive()

    @abstractmethod
    async def _write(self, data: bytes) -> None: ...


class ClientResponse(KeptAlive):
    def __init__(self, send: Send, keep_alive: Callable[[bool], bytes] = lambda _: b"") -> None:
        super().__init__(keep_alive)
        self.status = 200  # this and `headers`: where there is no reply
        self.headers: Headers = ()
        self._send = send
        self._unsent = b""  # what an interrupted write left

    async def write(self, data: bytes) -> None:
        """Send part of a stream. If this is interrupted, `end` sends it."""
        self._unsent = data
        if self._timer:
            self.stop_keeping_alive()
        await self._write(data)
        self._unsent = b""

    async def end(self, data: bytes = b"") -> None:
        if self._timer:
            self.stop_keeping_alive()
        data = self._unsent + data
        if not self.begun:
            await self.begin(len(data))
        await self._send({"type": "http.response.body", "body": data, "more_body": False})

    def replace_body(self, content_type: Headers) -> None:
        """For an answer of ours. It keeps the upstream's other headers, such as its rate limits."""
        kept = [header for header in self.reply.headers if header[0] not in dict(content_type)] if self.reply else []
        self.reply, self.status, self.headers = None, 200, [*kept, *content_type]

    def fail(self, status: int) -> None:
        """For an error of ours. A fault may pass. Anything else would be refused again, so it is not to be retried."""
        self.reply, self.status = None, status
        self.headers = JSON if status in (502, 503, 504) else (*JSON, (b"x-should-retry", b"false"))

    async def begin(self, length: int | None = None, *, as_it_is: bool = False) -> None:
        """`as_it_is` says that the body will be the upstream's, so that its length still holds."""
        self.begun = True
        status, given = (self.reply.status, self.reply.headers) if self.reply else (self.status, self.headers)
        own = _headers_for(self.shown()) if self.shown else []
        dropped = dict(own) if as_it_is else {b"content-length", *dict(own)}
        headers = [header for header in given if header[0] not in dropped]
        headers += own
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes) -> None:
        if not self.begun:
            await self.begin()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


def _headers_for(shown: Shown) -> list[tuple[bytes, bytes]]:
    session = frameworks.header_for(shown.session)
    headers = [
        (b"x-loopstop-action", shown.action.encode()),
        (b"x-loopstop-session", session.encode()),
        (b"x-loopstop-run", b"%d" % shown.run),
    ]
    return [*headers, (b"x-loopstop-reason", shown.reason.encode())] if shown.reason else headers
