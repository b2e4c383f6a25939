"""The engine's `Source` over a WebSocket: which socket a round takes, and how much of its request is sent."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from loopstop import frameworks
from loopstop.config import Upstream
from loopstop.dialects.adapting.table import adapted_headers
from loopstop.dialects.codec import encode, fields_of, object_of, restore_surrogates
from loopstop.dialects.responses.websocket import NOT_FOUND, History, client_event, shortened
from loopstop.engine.billing.prices import Target
from loopstop.engine.offload import offload
from loopstop.proxy.http.source import HttpSource
from loopstop.proxy.http.upstream import Headers
from loopstop.proxy.websocket.upstream import SocketReply, UpstreamSocket

# Codex takes another model's name in this header for a sanction on its account. Here headers come inside events.
_hide_model = partial(re.compile(rb'"(?:x-)?openai-model"(?=\s*:)', re.IGNORECASE).sub, b'"x-loopstop-model"')


class Lane:
    """The turns with one `stream_id`. They run one after the other, on a socket of their own."""

    def __init__(self, on_event: Callable[["Lane", bytes], None], on_close: Callable[[int], None]) -> None:
        self.lock = asyncio.Lock()
        self.history: History | None = None  # as the client knows it
        self.socket: UpstreamSocket | None = None
        self._on_event, self._on_close = on_event, on_close
        self._opened_with: object = None

    async def open(self, http: HttpSource) -> Headers:
        """Connect, unless the socket has this URL, key and headers. Returns the headers of a new handshake."""
        wanted = http.destination, http.raw_headers
        if self.socket and self.socket.is_open and self._opened_with == wanted:
            return ()
        self.close()
        socket, headers = await http.client.open_websocket(*wanted)
        self.socket = UpstreamSocket(socket, http.target.host, partial(self._on_event, self), self._on_close)
        self._opened_with = wanted
        return headers

    def keep(self, history: History | None, room: int) -> None:
        """After a turn. A history that is over `room` bytes is given up, together with the provider's form of it."""
        held = self.socket.history if self.socket else None
        if history:
            self.history = held if history == held else history  # one copy serves both, if they are equal
        if self.size > room:
            self.history = None
            if self.socket:
                self.socket.history = None

    @property
    def size(self) -> int:
        own, held = self.history, self.socket.history if self.socket else None
        return (len(own.items) if own else 0) + (len(held.items) if held and held is not own else 0)

    def close(self) -> None:
        if self.socket:
            self.socket.close()


class SocketSource(Struct, frozen=True):
    lane: Lane
    http: HttpSource  # with the headers of the handshake
    message_headers: Headers  # those that this message carries
    sent: bytes  # the client's message...
    whole: bytes  # ...and that with all its items, which is what the engine has
    items: bytes | None
    parent: History | None  # what the client left out

    @property
    def target(self) -> Target:
        return self.http.target

    async def send(self, body: bytes, *, asks_for_cost: bool = False) -> SocketReply:
        await self.lane.open(self.http)
        socket = self.lane.socket
        assert socket
        if self.http.is_other_model:
            reply = await socket.ask(await offload(len(body), self._with_own_headers, body), None)
            reply.edit = _hide_model
            return reply
        items = self.items if body is self.whole else await offload(len(body), lambda: client_event(body).items())
        if not (self.parent and socket.history and items is not None):
            return await socket.ask(body, items)
        is_unchanged = body is self.whole and socket.history == self.parent
        message = self.sent if is_unchanged else await offload(len(body), shortened, body, items, socket.history)
        reply = await socket.ask(message, items)
        return await socket.ask(body, items) if reply.error_code == NOT_FOUND else reply

    def for_model(self, model: str) -> "SocketSource":
        headers = adapted_headers(self.message_headers, model)
        return replace(self, http=self.http.for_model(model), message_headers=headers)

    def beside(self, kind: str, model: str | None) -> HttpSource | None:
        headers = [header for header in self.http.raw_headers if b"responses_websockets" not in header[1]]
        return replace(self.http, raw_headers=[*headers, *self.message_headers]).beside(kind, model)

    def elsewhere(self, kind: str, upstream: Upstream, path: str) -> HttpSource:
        return self.http.elsewhere(kind, upstream, path)

    def _with_own_headers(self, body: bytes) -> bytes:
        """Without the headers in the message that the other model would reject."""
        fields, names = fields_of(body), {"", *(name.decode() for name, _ in self.message_headers)}
        if metadata := object_of(fields.get("client_metadata", b"")):
            kept = {key: value for key, value in metadata.items() if frameworks.header_named_by(key) in names}
            return restore_surrogates(encode(fields | {"client_metadata": kept}))
        return body
