"""What is waiting to be written to one client, and the form that its response takes.

The response is the server's own for as long as nothing goes wrong. It begins as late as it can, so that a timeout or a
retry can still decide what it is. Once it is a stream, all that follows is sent as events.
"""

import asyncio
from codecs import BOM_UTF8

from msgspec import Struct

from loopstop.dialects.sse import data_of
from loopstop.guard.policy import Policy
from loopstop.mcp.calls import Channel
from loopstop.mcp.http.upstream import McpUpstream
from loopstop.mcp.messages import RpcMessage
from loopstop.mcp.relay import ToolRelay
from loopstop.proxy.http.response import JSON, ClientResponse, stream_headers
from loopstop.proxy.http.upstream import Headers

MAX_EVENT_IDS = 100  # of one stream, from which a client can resume with its call still followed

_NO_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")  # in JSON they can only be white space


class WholeResponse(Struct, frozen=True):
    """A response that is no stream."""

    status: int
    headers: Headers
    body: bytes


class McpSession(Struct):
    """What the requests of one client share."""

    relay: ToolRelay
    resumable: dict[bytes, "Outbox"] = {}  # unfinished calls, by the id of each event that their client got


class Outbox(Channel):
    def __init__(self, policy: Policy, session: McpSession, upstream: McpUpstream) -> None:
        super().__init__(policy)
        self.session = session
        self.upstream = upstream
        self.has_had_calls = False
        self.error_reply: WholeResponse | None = None  # passed on whole, unless the response has begun
        self._stream_headers: Headers | None = None
        self._response_headers: Headers = JSON
        self._events: list[bytes] = []  # this and the next: not yet written
        self._responses: list[bytes] = []
        self._event_ids: list[bytes] = []
        self._changed = asyncio.Event()
        self._written = asyncio.Event()

    def answer(self, response: RpcMessage) -> None:
        self.add_response(response.data, self._response_headers)

    def rest(self, response: ClientResponse) -> bytes:
        """All of the body that is not yet written. If the response has not begun, this sets its status and headers."""
        if response.begun or self._stream_headers is not None or (len(self._responses) > 1 and not self.error_reply):
            return self._take_stream(response)
        if self._responses and not self.error_reply:
            whole = WholeResponse(200, self._response_headers, self._responses.pop())
        else:
            whole = self.error_reply or WholeResponse(202, (), b"")  # the client has cancelled its call
        response.status, response.headers = whole.status, whole.headers
        return whole.body

    def begin_stream(self, headers: Headers) -> None:
        if self._stream_headers is None:
            self._stream_headers = headers
            self._changed.set()

    def add_event(self, event: bytes, id: bytes = b"") -> None:
        self._events.append(event)
        self._written.clear()
        self._changed.set()
        if id and self.calls:
            self._event_ids.append(id)
            self.session.resumable[id] = self
            if len(self._event_ids) > MAX_EVENT_IDS:
                self.session.resumable.pop(self._event_ids.pop(0), None)

    def add_response(self, data: bytes, headers: Headers) -> None:
        self._responses.append(data)
        self._response_headers = headers
        self._changed.set()

    async def written(self) -> None:
        """Back-pressure: wait until the client has taken the events so far."""
        if self._events:
            await self._written.wait()

    def _take_stream(self, response: ClientResponse) -> bytes:
        self.begin_stream(stream_headers())
        response.headers = self._stream_headers or ()
        data = b"".join([*self._events, *(with_data(b"event: message", each) for each in self._responses)])
        self._events, self._responses = [], []
        return data


def with_data(event: bytes, data: bytes) -> bytes:
    """The event with other data, and still with its type and id."""
    kept = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"%bdata: %b\n\n" % (b"".join(kept), data.strip().translate(_NO_LINE_ENDS))


def fields_of(event: bytes) -> dict[bytes, bytes]:
    """An event's `data`, `id`, `retry` and so on."""
    lines = (line.partition(b":") for line in event.removeprefix(BOM_UTF8).splitlines())
    return {name: value.removeprefix(b" ") for name, _, value in lines} | {b"data": data_of(event)}
