"""The configured server, as one client reaches it."""

import asyncio
import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

from msgspec import Struct
from yarl import URL

from loopstop.engine.billing.prices import Target
from loopstop.engine.errors import UpstreamError
from loopstop.mcp.messages import RpcMessage
from loopstop.proxy.http.upstream import Headers, HttpReply, UpstreamClient
from loopstop.proxy.routing.routes import Destination

NOTIFY_SECONDS = 5.0

_COOKIE_PATH = re.compile(rb";\s*path\s*=[^;]*", re.IGNORECASE)


class McpUpstream(Struct, frozen=True):
    """Each method but `notify` raises `UpstreamError`."""

    client: UpstreamClient
    url: str
    headers: Headers  # of the client's request
    name: str
    notifying: set[asyncio.Task[None]]  # the notifications in flight, which a shutdown waits for

    async def pass_on(self, method: str, body: bytes) -> HttpReply:
        return await self._send(method, self.headers, body)

    async def post(self, body: bytes, method: str) -> HttpReply:
        """A body that the relay wrote, with the headers of the client's call. `method` is the one in that body."""
        headers = self._without(b"content-encoding")
        if method and (named := dict(headers).get(b"mcp-method")) and named != method.encode():
            headers = [*self._without(b"content-encoding", b"mcp-method", b"mcp-name", b"mcp-param-")]
            headers.append((b"mcp-method", method.encode()))
        return await self._send("POST", headers, body)

    async def resume(self, event_id: bytes) -> HttpReply:
        """The rest of a stream, after this event."""
        headers = self._without(b"content-", b"accept", b"last-event-id")
        return await self._send("GET", [*headers, (b"accept", b"text/event-stream"), (b"last-event-id", event_id)], b"")

    def notify(self, notification: RpcMessage) -> None:
        """In the background, since the client's response may end first."""
        self.notifying.add(task := asyncio.create_task(self._notify(notification)))
        task.add_done_callback(self.notifying.discard)

    async def _notify(self, notification: RpcMessage) -> None:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(NOTIFY_SECONDS):
                (await self.post(notification.data, notification.method)).close()

    def _without(self, *prefixes: bytes) -> list[tuple[bytes, bytes]]:
        return [(name, value) for name, value in self.headers if not name.startswith(prefixes)]

    async def _send(self, method: str, headers: Headers, body: bytes) -> HttpReply:
        reply = await self.client.send(method, _destination(self.url), headers, body, readable=True)
        reply.headers = [(name, self._scoped(text) if name == b"set-cookie" else text) for name, text in reply.headers]
        return reply

    def _scoped(self, cookie: bytes) -> bytes:
        """The model and all servers share our origin, so a cookie for a wider path would be sent to the others."""
        return _COOKIE_PATH.sub(b"", cookie) + f"; Path=/mcp/{quote(self.name, safe='')}".encode()


@lru_cache(maxsize=256)
def _destination(url: str) -> Destination:
    parsed = URL(url)
    return Destination(str(parsed), None, Target("", host=parsed.host_port_subcomponent or ""))
