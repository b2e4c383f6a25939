"""One request of a client, and its response.

The response is the server's own for as long as nothing goes wrong. It begins as late as it can, so that a timeout or a
retry can still decide what it is. Once it is a stream, all that follows is sent as events.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial

from loopstop.guard.policy import Policy
from loopstop.mcp.calls import Channel
from loopstop.mcp.http.events import event_of
from loopstop.mcp.http.fetch import Fetch, WholeResponse
from loopstop.mcp.http.session import McpSession
from loopstop.mcp.http.upstream import McpUpstream
from loopstop.mcp.messages import LISTEN, Id, RpcMessage, cancellation, joined, parse
from loopstop.proxy.http.replies import Headers
from loopstop.proxy.http.response import EVENT_STREAM, JSON, ClientResponse

RESUME_WITHIN = 60.0  # seconds for which a call is kept for a client that has lost its stream
MAX_EVENT_IDS = 100  # of one stream, from which a client can resume with its call still followed


class Exchange(Channel):
    def __init__(
        self,
        policy: Policy,
        session: McpSession,
        upstream: McpUpstream,
        in_background: Callable[[Coroutine[None, None, None]], None],
    ) -> None:
        super().__init__(policy)
        self.session = session
        self.upstream = upstream
        self.has_had_calls = False
        self.is_listening = False  # it is for notifications, and has no end of its own
        self.error_reply: WholeResponse | None = None  # passed on whole, unless the response has begun
        self._in_background = in_background
        self._fetches: set[Fetch] = set()
        self._stream_headers: Headers | None = None
        self._response_headers: Headers = JSON
        self._events: list[bytes] = []  # this and the next: not yet written
        self._responses: list[bytes] = []
        self._event_ids: list[bytes] = []
        self._changed = asyncio.Event()
        self._written = asyncio.Event()

    def start(self, method: str, sent: bytes, plain: bytes, last_event_id: bytes) -> None:
        """`sent` is the request's body, and `plain` the same without its compression."""
        if method == "GET" and (interrupted := self.session.resumable.get(last_event_id)):
            self._take_over(interrupted, last_event_id)
            return
        parsed = parse(plain)
        self.has_had_calls = any(message.is_call for message in parsed)
        self.is_listening = method == "GET" or parsed[0].method == LISTEN
        passed = self.session.relay.from_client(parsed, self)
        ids = [message.id for message in passed if message.method and message.id is not None]
        if (body := joined(plain, parsed, passed)) is plain:
            self._fetches.add(Fetch(self, partial(self.upstream.pass_on, method, sent), ids))
        elif body:
            self._fetches.add(Fetch(self, partial(self.upstream.post, body, ""), ids))

    async def respond(self, response: ClientResponse) -> bytes:
        """Write until no call and no reply of the server is left. Returns the end of the body."""
        while self.calls or self._fetches:
            self._changed.clear()
            if self._events or self._responses or (self._stream_headers is not None and not response.begun):
                await response.write(self._take_stream(response))
            else:
                self._written.set()
                await self._changed.wait()
        return self.rest(response)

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

    def leave(self) -> None:
        """The response is over. Before 2026-07-28, a client that lost it may come back for the rest."""
        self._close_fetches()
        if self.calls and self._event_ids:
            self.session.relay.stop_retrying(self)
            asyncio.get_running_loop().call_later(RESUME_WITHIN, self._forget)
        else:
            self._forget()

    def answer(self, response: RpcMessage) -> None:
        self._responses.append(response.data)
        self._changed.set()

    def send(self, request: RpcMessage) -> None:
        assert request.id is not None
        if request.is_call:
            self.error_reply = None
        post = partial(self.upstream.post, request.data, request.method)
        self._fetches.add(Fetch(self, post, [request.id], is_hidden=not request.is_call))

    def cancel(self, request: RpcMessage, reason: str) -> None:
        self.drop(request.id)
        if not request.is_stateless:  # before 2026-07-28, a closed connection cancels nothing
            self._in_background(self.upstream.notify(cancellation(request.id, reason)))

    def drop(self, id: Id | None) -> None:
        for fetch in [fetch for fetch in self._fetches if id in fetch.ids]:
            fetch.waiting.discard(id)
            if not fetch.waiting:
                fetch.close()

    def call_ended(self) -> None:
        self._changed.set()

    def fetch_ended(self, fetch: Fetch) -> None:
        self._fetches.discard(fetch)
        self._changed.set()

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
        self.begin_stream(EVENT_STREAM)
        response.headers = self._stream_headers or ()
        data = b"".join([*self._events, *map(event_of, self._responses)])
        self._events, self._responses = [], []
        return data

    def _take_over(self, interrupted: "Exchange", last_event_id: bytes) -> None:
        """The client resumes a call's stream. The server sends its events again, and our own answers move here."""
        self.session.relay.stop_retrying(interrupted)
        self.has_had_calls = True
        self.calls, interrupted.calls = interrupted.calls, set()
        self._responses, interrupted._responses = interrupted._responses, []
        self._event_ids, interrupted._event_ids = interrupted._event_ids, []
        self.session.resumable.update(dict.fromkeys(self._event_ids, self))
        interrupted._close_fetches()
        self.begin_stream(EVENT_STREAM)
        for call in self.calls:
            call.channel = self
        if ids := [call.sent.id for call in self.calls if call.sent.id is not None]:
            self._fetches.add(Fetch(self, partial(self.upstream.pass_on, "GET", b""), ids, resumes=last_event_id))
        self.upstream = interrupted.upstream  # a retry needs the headers of the call

    def _close_fetches(self) -> None:
        for fetch in [*self._fetches]:
            fetch.close()

    def _forget(self) -> None:
        self.session.relay.forget_calls(self)
        self._close_fetches()
        while self._event_ids:
            self.session.resumable.pop(self._event_ids.pop(), None)
