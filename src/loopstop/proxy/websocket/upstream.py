"""A WebSocket to the provider. It carries one answer at a time, since only closing it cancels an answer."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import WSCloseCode, WSMsgType
from msgspec import Struct
from msgspec.json import Decoder

from loopstop.dialects.codec import count, mapping, read, string
from loopstop.dialects.responses.reader import ENDINGS
from loopstop.dialects.responses.websocket import SEPARATOR, TIME_LIMIT, History, history_after
from loopstop.dialects.windows import WINDOWS_EVENT, headers_of_event
from loopstop.engine.errors import UpstreamError
from loopstop.engine.relay.rounds import MAX_HELD
from loopstop.proxy.http.upstream import ERRORS, Headers, WebSocket

_LAST = frozenset({*ENDINGS, "error"})
_PASSED_CODES = (WSCloseCode.OK, WSCloseCode.GOING_AWAY, WSCloseCode.POLICY_VIOLATION, WSCloseCode.SERVICE_RESTART)


class _Event(Struct, gc=False):
    type: str = ""
    status: Any = None
    error: Any = None


_EVENT, _UNREADABLE = Decoder(_Event), _Event()


class SocketReply:
    """A `Reply`. An error in place of the response gives it its status, and is its body."""

    def __init__(self, host: str, cancel: Callable[[], object]) -> None:
        self.status = 0  # until the response or an error has come
        self.error_code = ""
        self.headers: Headers = ()
        self.events: list[bytes] = []
        self.edit: Callable[[bytes], bytes] | None = None  # is applied to what is read
        self.is_over = False
        self._host, self._cancel = host, cancel
        self._taken = self._size = 0  # events that have been read, and the bytes of all
        self._is_broken = False
        self._changed = asyncio.Event()

    def add(self, data: bytes) -> None:
        event = read(_EVENT, data) or _UNREADABLE
        if event.type in (WINDOWS_EVENT, "error"):
            self.headers = [*self.headers, *headers_of_event(data)]
        if not self.status and event.type == "error":
            self.error_code, self._taken = string(mapping(event.error).get("code")), len(self.events)
            # The time limit comes as a 400, which the engine would take for a rejection of its amendments.
            self.status = 503 if self.error_code == TIME_LIMIT else max(count(event.status) or 502, 400)
        elif not self.status and event.type.startswith("response.") and event.type != "response.metadata":
            self.status = 200
        self.events.append(data)
        self.is_over, self._size = event.type in _LAST, self._size + len(data)
        self._changed.set()
        # After an error in the middle, the provider may send more of this answer, and nobody would count it.
        if self._size > MAX_HELD or (event.type == "error" and self.status == 200):
            self._cancel()

    def break_off(self) -> None:
        self._is_broken = True
        self._changed.set()

    async def begin(self) -> None:
        while not self.status:
            await self._wait()

    def is_stream(self, asked: bool) -> bool:
        return True

    def is_drained(self) -> bool:
        return self.is_over and self._taken == len(self.events)

    async def read(self, most: int | None = None) -> bytes:
        """With `most`, one event."""
        while self._taken == len(self.events) and not self.is_over:
            await self._wait()
        events = self.events[self._taken : self._taken + 1 if most else None]
        self._taken += len(events)
        data = SEPARATOR.join([*events, b""] if self.status == 200 else events)
        return self.edit(data) if self.edit else data

    def close(self) -> None:
        if not self.is_over:
            self._cancel()

    async def _wait(self) -> None:
        if self._is_broken:
            raise UpstreamError(f"The answer from {self._host} broke off: the WebSocket was closed")
        self._changed.clear()
        await self._changed.wait()


class UpstreamSocket:
    def __init__(
        self, socket: WebSocket, host: str, on_event: Callable[[bytes], None], on_close: Callable[[int], None]
    ) -> None:
        """`on_event` gets the events between answers, and `on_close` the code if the provider ends the connection."""
        self.history: History | None = None  # what the provider holds for this connection
        self.is_open = True
        self._socket, self._host, self._on_event, self._on_close = socket, host, on_event, on_close
        self._reply: SocketReply | None = None
        self._items: bytes | None = None  # of the request that is being answered
        self._windows: Headers = ()  # reported since the last answer
        self._reading = asyncio.create_task(self._read())

    async def ask(self, message: bytes, items: bytes | None) -> SocketReply:
        """Raises `UpstreamError`. `items` are all that the model will read."""
        reply = self._reply = SocketReply(self._host, self.close)
        reply.headers, self._windows = self._windows, ()
        self.history, self._items = None, items  # the provider keeps only the latest, and none after a failure
        try:
            await self.send(message)
            await reply.begin()
        except BaseException:
            reply.close()
            raise
        return reply

    async def send(self, message: bytes) -> None:
        try:
            await self._socket.send_frame(message, WSMsgType.TEXT)
        except ERRORS:
            raise UpstreamError(f"The WebSocket to {self._host} was closed.") from None

    def close(self) -> None:
        if self.is_open:
            self.is_open, self.history = False, None
            # A task that is cancelled before its first step would not close the socket.
            asyncio.get_running_loop().call_soon(self._reading.cancel)

    async def _read(self) -> None:
        """It reads between answers too, or the provider's pings would go unanswered."""
        try:
            while (message := await self._socket.receive()).type is WSMsgType.TEXT and self.is_open:
                if (reply := self._reply) is None:
                    self._windows = headers_of_event(message.data) or self._windows
                    self._on_event(message.data)
                    continue
                reply.add(message.data)
                if reply.is_over:
                    self.history, self._reply, self._items = history_after(self._items, reply.events), None, None
            if self.is_open:
                code = self._socket.close_code
                self._on_close(code if code in _PASSED_CODES else WSCloseCode.INTERNAL_ERROR)
        finally:
            self.is_open = False
            if self._reply:
                self._reply.break_off()
            await self._socket.close()
