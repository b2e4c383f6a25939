"""One request of a client: the fetches that it takes, and the writing of its response."""

import asyncio
from collections.abc import Sequence
from functools import partial

from loopstop.guard.policy import Policy
from loopstop.mcp.http.fetch import Fetch, SendRequest
from loopstop.mcp.http.outbox import McpSession, Outbox
from loopstop.mcp.http.upstream import McpUpstream
from loopstop.mcp.messages import LISTEN, Id, RpcMessage, cancellation, joined, parse
from loopstop.proxy.http.response import ClientResponse, stream_headers

RESUME_WITHIN = 60.0  # seconds for which a call is kept for a client that has lost its stream


class Exchange(Outbox):
    def __init__(self, policy: Policy, session: McpSession, upstream: McpUpstream) -> None:
        super().__init__(policy, session, upstream)
        self.is_listening = False  # it is for notifications, and has no end of its own
        self._fetches: set[Fetch] = set()

    def start(self, method: str, sent: bytes, plain: bytes, last_event_id: bytes) -> None:
        """`sent` is the request's body, and `plain` the same without its compression."""
        if method == "GET" and isinstance(interrupted := self.session.resumable.get(last_event_id), Exchange):
            self._take_over(interrupted, last_event_id)
            return
        parsed = parse(plain)
        self.has_had_calls = any(message.is_call for message in parsed)
        self.is_listening = method == "GET" or parsed[0].method == LISTEN
        passed = self.session.relay.from_client(parsed, self)
        ids = [message.id for message in passed if message.method and message.id is not None]
        if (body := joined(plain, parsed, passed)) is plain:
            self._fetch(partial(self.upstream.pass_on, method, sent), ids)
        elif body:
            self._fetch(partial(self.upstream.post, body, ""), ids)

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

    def leave(self) -> None:
        """The response is over. Before 2026-07-28, a client that lost it may come back for the rest."""
        self._close_fetches()
        if self.calls and self._event_ids:
            self.session.relay.stop_retrying(self)
            asyncio.get_running_loop().call_later(RESUME_WITHIN, self._forget)
        else:
            self._forget()

    def send(self, request: RpcMessage) -> None:
        assert request.id is not None
        if request.is_call:
            self.error_reply = None
        post = partial(self.upstream.post, request.data, request.method)
        self._fetch(post, [request.id], is_hidden=not request.is_call)

    def cancel(self, request: RpcMessage, reason: str) -> None:
        self.drop(request.id)
        if not request.is_stateless:  # before 2026-07-28, a closed connection cancels nothing
            self.upstream.notify(cancellation(request.id, reason))

    def drop(self, id: Id | None) -> None:
        for fetch in [fetch for fetch in self._fetches if id in fetch.ids]:
            fetch.waiting.discard(id)
            if not fetch.waiting:
                fetch.close()

    def call_ended(self) -> None:
        self._changed.set()

    def _fetch(self, send: SendRequest, ids: Sequence[Id], *, is_hidden: bool = False, resumes: bytes = b"") -> None:
        self._fetches.add(Fetch(self, self._fetch_ended, send, ids, is_hidden=is_hidden, resumes=resumes))

    def _fetch_ended(self, fetch: Fetch) -> None:
        self._fetches.discard(fetch)
        self._changed.set()

    def _take_over(self, interrupted: "Exchange", last_event_id: bytes) -> None:
        """The client resumes a call's stream. The server sends its events again, and our own answers move here."""
        self.session.relay.stop_retrying(interrupted)
        self.has_had_calls = True
        self.calls, interrupted.calls = interrupted.calls, set()
        self._responses, interrupted._responses = interrupted._responses, []
        self._event_ids, interrupted._event_ids = interrupted._event_ids, []
        self.session.resumable.update(dict.fromkeys(self._event_ids, self))
        interrupted._close_fetches()
        self.begin_stream(stream_headers())
        for call in self.calls:
            call.channel = self
        if ids := [call.sent.id for call in self.calls if call.sent.id is not None]:
            self._fetch(partial(self.upstream.pass_on, "GET", b""), ids, resumes=last_event_id)
        self.upstream = interrupted.upstream  # a retry needs the headers of the call

    def _close_fetches(self) -> None:
        for fetch in [*self._fetches]:
            fetch.close()

    def _forget(self) -> None:
        self.session.relay.forget_calls(self)
        self._close_fetches()
        while self._event_ids:
            self.session.resumable.pop(self._event_ids.pop(), None)
