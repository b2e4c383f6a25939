"""The engine's `Sink` over a WebSocket."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSMsgType, web

from loopstop.dialects.responses.websocket import SEPARATOR
from loopstop.proxy.http.response import KeptAlive

EVENTS_AT_ONCE = 1024  # before other streams get their turn


class SocketSink(KeptAlive):
    """It is never `begun`, since an error has the same form before and after other events."""

    def __init__(self, socket: "web.WebSocketResponse[bool]", keep_alive: Callable[[bool], bytes]) -> None:
        super().__init__(keep_alive)
        self.events: list[bytes] = []
        self._socket = socket
        self._sent = 0  # how many of the events

    def add(self, data: bytes) -> None:
        """The next `write` sends these events first."""
        self.events += filter(None, data.split(SEPARATOR))

    async def write(self, data: bytes) -> None:
        """If this is interrupted, the next call sends the rest."""
        self.stop_keeping_alive()
        self.add(data)
        with suppress(ConnectionError):  # the connection notices that the client has left
            for event in self.events[self._sent :]:
                self._sent += 1
                await self._socket.send_frame(event, WSMsgType.TEXT)
                if not self._sent % EVENTS_AT_ONCE:
                    await asyncio.sleep(0)

    async def _write(self, data: bytes) -> None:
        with suppress(ConnectionError):
            await self._socket.send_frame(data.removesuffix(SEPARATOR), WSMsgType.TEXT if data else WSMsgType.PING)
